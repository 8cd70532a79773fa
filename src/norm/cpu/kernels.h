// The vector kernels of the norms in norm/norm.h. RMSNorm itself is the row kernel that the fused
// write uses, in cpu/rows/. Tables and buffers are fp32, of padded_width().
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/activation.h"
#include "cpu/dispatch.h"
#include "cpu/rows.h"

namespace latentops::cpu {

struct WrittenRows {
  std::byte* data = nullptr;
  int64_t stride = 0;  // in bytes

  template <class T>
  T* row(int64_t r) const {
    return reinterpret_cast<T*>(data + r * stride);
  }
};

// Whole rows, a group at a time. Each is read from memory once.
struct LayerNormJob {
  Rows x{};
  DType type = DType::none;
  WrittenRows out{};
  int count = 0;  // at most kRowGroup
  int64_t width = 0;
  const float* weight = nullptr;
  const float* bias = nullptr;
  double epsilon = 0;
  bool streams = false;     // only for rows of whole, aligned cache lines
  float* buffer = nullptr;  // kRowGroup rows
};

// sum = x + residual, in rows [first, first + count). 16-bit sums also go to `unrounded`, in fp32.
struct AddJob {
  Rows x{};
  Rows residual{};
  WrittenRows sum{};
  // Dense rows, each of which may spill into the next before that is written.
  float* unrounded = nullptr;
  int first = 0;
  int count = 0;
  int64_t width = 0;
};

// For each column of some rows, adds the sums of x - pivot and of its square, in float64.
struct ColumnSumsJob {
  Rows x{};
  int count = 0;  // at most kColumnRows
  int64_t width = 0;
  const float* pivot = nullptr;
  double* sums = nullptr;
  double* squares = nullptr;
};
inline constexpr int kColumnRows = 32;

// out = activation((x - mean) * factor + offset), with those three for each column.
struct ColumnNormJob {
  Rows x{};
  WrittenRows out{};
  int count = 0;
  int64_t width = 0;
  const float* mean = nullptr;
  const float* factor = nullptr;
  const float* offset = nullptr;
  bool streams = false;
};

// One set's values. The buffers are overwritten, and `grad` becomes the gradient of x.
struct NormGradientJob {
  float* x = nullptr;
  float* grad = nullptr;  // padded with zeros
  const float* weight = nullptr;
  const float* bias = nullptr;
  int64_t size = 0;
  bool centres = false;
  double epsilon = 0;
  double* for_weight = nullptr;  // these two are added to
  double* for_bias = nullptr;
};

template <class Job>
using NormKernel = void (*)(const Job& job);

struct NormKernels {
  NormKernel<AddJob> (*add)(DType type);
  NormKernel<LayerNormJob> (*layer_norm)(DType type, Activation activation);
  NormKernel<ColumnSumsJob> (*column_sums)(DType type);
  NormKernel<ColumnNormJob> (*columns)(DType type, Activation activation);
  NormKernel<NormGradientJob> (*gradient)(Activation activation);
};

}  // namespace latentops::cpu
