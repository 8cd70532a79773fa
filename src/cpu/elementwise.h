// Kernels that make each value from the values at the same place.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "core/activation.h"
#include "cpu/dispatch.h"
#include "latentops/declaration.h"

namespace latentops::cpu {

struct Formula {
  Activation activation = Activation::none;  // none stands for sigmoid
  // Of x and the result's gradient; for sigmoid, of the result and its gradient.
  bool is_gradient = false;
};

// Dense values of one type. A formula of one input ignores the second.
struct MapJob {
  std::array<const std::byte*, 2> from{};
  std::byte* to = nullptr;
  int64_t count = 0;
  bool streams = false;
};
using MapValues = void (*)(const MapJob& job);

struct ElementwiseKernels {
  MapValues (*map)(Formula formula, DType type);
};

// The tile of an operator that uses map_values(): the fewest values that a thread takes.
inline Tile grain_tile() { return {"grain", 1 << 14, {1 << 12, 1 << 14, 1 << 16, 1 << 18}}; }

// out = formula(first, second), on fp16, bf16 or fp32 tensors of one type and shape.
void map_values(const Context& context, Formula formula, const Tensor& out, const Tensor& first,
                const Tensor& second);

}  // namespace latentops::cpu
