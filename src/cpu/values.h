// Kernels that make each value from the values at the same place.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "cpu/isa.h"
#include "latentops/declaration.h"

namespace latentops::cpu {

enum class Formula {
  sigmoid,
  sigmoid_gradient,  // of the result, and its gradient
};

// Dense values of one type. A formula of one input ignores the second.
struct MapJob {
  std::array<const std::byte*, 2> from{};
  std::byte* to = nullptr;
  int64_t count = 0;
  bool streams = false;
};
using MapValues = void (*)(const MapJob& job);

// One row, in fp32 buffers that are padded with zeros to whole vectors.
struct NormGradientJob {
  const float* x = nullptr;
  const float* weight = nullptr;
  float* grad = nullptr;  // the result's, which becomes x's
  int64_t width = 0;
  double epsilon = 0;
  double* weight_sums = nullptr;  // added to
};

struct ValueKernels {
  MapValues (*map)(Formula formula, DType type);
  void (*norm_gradient)(const NormGradientJob& job);
};

template <Isa kIsa>
const ValueKernels& value_kernels_for();

// Those of the active instruction set.
const ValueKernels& value_kernels();

// The tile of an operator that uses map_values(): the fewest values that a thread takes.
inline Tile grain_tile() { return {"grain", 1 << 14, {1 << 12, 1 << 14, 1 << 16, 1 << 18}}; }

// out = formula(first, second), on fp16, bf16 or fp32 tensors of one type and shape.
void map_values(const Context& context, Formula formula, const Tensor& out, const Tensor& first,
                const Tensor& second);

}  // namespace latentops::cpu
