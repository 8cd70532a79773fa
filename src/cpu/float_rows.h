// Rows of fp16, bf16 or fp32 as fp32, one at a time, for kernels that are not bound by that.
#pragma once

#include <algorithm>

#include "core/walk.h"
#include "cpu/rows.h"
#include "latentops/numbers.h"

namespace latentops::cpu {

// Room for a row, and for zeros up to a whole number of any vectors.
inline int64_t padded_width(int64_t width) { return round_up(width, 32); }

inline void convert_row(DType from_type, const void* from, DType to_type, void* to, int64_t width) {
  StoreJob job;
  job.x.data = static_cast<const std::byte*>(from);
  job.width = width;
  job.store_at(to, 0, 1);
  row_kernels().store({.from = from_type, .to = to_type})(job, 0, 1);
}

// `row` is one of the tensor's.
inline void read_floats(const Tensor& tensor, const std::byte* row, float* to) {
  const int64_t width = tensor.shape[-1];
  const int64_t stride = byte_stride(tensor, -1);
  if (stride == size_of(tensor.dtype))
    return convert_row(tensor.dtype, row, DType::fp32, to, width);
  visit_float(tensor.dtype, [&]<class T>(T) {
    for (int64_t d = 0; d < width; ++d)
      to[d] = to_float(*reinterpret_cast<const T*>(row + d * stride));
  });
}

inline void read_padded(const Tensor& tensor, const std::byte* row, float* to) {
  read_floats(tensor, row, to);
  std::fill(to + tensor.shape[-1], to + padded_width(tensor.shape[-1]), 0);
}

inline void write_floats(const float* from, const Tensor& tensor, std::byte* row) {
  convert_row(DType::fp32, from, tensor.dtype, row, tensor.shape[-1]);
}

}  // namespace latentops::cpu
