// Reading and writing rows of fp16, bf16 or fp32 with any strides.
#pragma once

#include <algorithm>

#include "core/walk.h"
#include "cpu/rows.h"
#include "latentops/numbers.h"

namespace latentops::cpu {

// Room for a row, and for zeros up to a whole number of any vectors.
inline int64_t padded_width(int64_t width) { return round_up(width, 64); }

// A kernel takes longer to start than a plain loop takes for fewer values.
inline constexpr int64_t kNarrowRow = 16;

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
  if (stride == size_of(tensor.dtype) && width >= kNarrowRow)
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

// A weight or a bias. An absent one is all `otherwise`.
inline void fill_padded(const Tensor& tensor, float otherwise, int64_t width, float* table) {
  if (tensor) return read_padded(tensor, static_cast<const std::byte*>(tensor.data), table);
  std::fill_n(table, padded_width(width), otherwise);
}

inline void write_floats(const float* from, const Tensor& tensor, std::byte* row) {
  convert_row(DType::fp32, from, tensor.dtype, row, tensor.shape[-1]);
}

// A tensor's rows in their own type, copied only if its last axis is strided. It may be absent.
class DenseRows {
 public:
  DenseRows(const Tensor& tensor, int most_rows, Arena& arena)
      : tensor_(tensor),
        copies_(arena.take(is_dense_ ? 0 : most_rows * tensor.shape[-1] * size_of(tensor.dtype))) {}

  Rows read(const std::byte* first, int64_t stride, int count) const {
    if (is_dense_) return {first, stride};
    const int64_t width = tensor_.shape[-1];
    const int64_t value_stride = byte_stride(tensor_, -1);
    // Column by column, as the rows of such a tensor tend to be neighbours in memory.
    visit_float(tensor_.dtype, [&]<class T>(T) {
      for (int64_t d = 0; d < width; ++d) {
        for (int r = 0; r < count; ++r)
          reinterpret_cast<T*>(copies_)[r * width + d] =
              *reinterpret_cast<const T*>(first + r * stride + d * value_stride);
      }
    });
    return {copies_, width * size_of(tensor_.dtype)};
  }

 private:
  const Tensor& tensor_;
  bool is_dense_ = !tensor_ || tensor_.shape[-1] == 1 || tensor_.strides[-1] == 1;
  std::byte* copies_;
};

}  // namespace latentops::cpu
