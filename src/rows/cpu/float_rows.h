// Reading and writing rows of fp16, bf16 or fp32 with any strides.
#pragma once

#include <algorithm>

#include "core/arena.h"
#include "core/walk.h"
#include "cpu/rows.h"
#include "latentops/numbers.h"

namespace latentops::cpu {

// Streams if that would pay and the addresses allow it. `address_bits` is the bitwise or of the
// first address and the strides; `alignment` is what the widest store needs.
StoreMode store_mode(bool would_pay, uint64_t address_bits, int64_t alignment = kLineBytes);

// The same for the rows of an operator's output.
StoreMode output_mode(const Tensor& out);

// How many rows to take at a time, so that a batch's buffers stay small.
inline int batch_size(int64_t rows, int64_t width) {
  constexpr int64_t kValues = int64_t{20} * 1024;
  const int64_t groups =
      std::clamp<int64_t>(kValues / (kRowGroup * width + 1), 1, kMaxBatch / kRowGroup);
  return static_cast<int>(std::min(rows, groups * kRowGroup));
}

// A tensor's values as an fp32 table of `length`, repeated if it has fewer.
void fill_table(const Tensor& tensor, int64_t length, float* table);

// The int32 or int64 at an address.
inline int64_t index_from(DType type, const std::byte* at) {
  return type == DType::int32 ? *reinterpret_cast<const int32_t*>(at)
                              : *reinterpret_cast<const int64_t*>(at);
}

// One operand's rows. Those with a strided last axis are made dense, a batch at a time.
class RowReader {
 public:
  // Strides are in bytes.
  RowReader(DType type, int64_t width, int64_t row_stride, int64_t value_stride, int64_t rows,
            int batch, Arena& arena, bool picks = false)
      : type_(type),
        width_(width),
        row_stride_(row_stride),
        value_stride_(value_stride),
        lookahead_(rows > kPrefetchFromRows ? kLookaheadRows * row_stride : 0),
        dense_(is_dense() && !picks ? nullptr : arena.take(batch * width * size_of(type))) {}

  // The batch is `count` rows out of `available`.
  Rows read(const std::byte* first, int count, int64_t available) const {
    return is_dense() ? Rows{first, row_stride_, lookahead_, available} : gather(first, count);
  }

  // Rows by number, for a reader that was made to pick.
  Rows pick(const std::byte* table, int count, const int64_t* numbers) const {
    return gather(table, count, numbers);
  }

 private:
  // The input of a short call has usually just been computed, and is still in the CPU's caches.
  static constexpr int64_t kPrefetchFromRows = 256;
  static constexpr int64_t kLookaheadRows = 24;

  bool is_dense() const { return width_ <= 1 || value_stride_ == size_of(type_); }
  Rows gather(const std::byte* first, int count, const int64_t* numbers = nullptr) const;

  DType type_;
  int64_t width_;
  int64_t row_stride_;
  int64_t value_stride_;
  int64_t lookahead_;
  std::byte* dense_;
};

// Room for a row, and for zeros up to a whole number of any vectors.
inline int64_t padded_width(int64_t width) { return round_up(width, 64); }

// A kernel takes longer to start than a plain loop takes for fewer values.
inline constexpr int64_t kNarrowRow = 16;

inline void convert_row(DType from_type, const void* from, DType to_type, void* to, int64_t width) {
  StoreJob job;
  job.x.data = static_cast<const std::byte*>(from);
  job.width = width;
  job.store_at(to, 0, 1);
  kernels_for<RowKernels>().store({.from = from_type, .to = to_type})(job, 0, 1);
}

// `width` values from one of the tensor's rows, or from inside one.
inline void read_floats(const Tensor& tensor, const std::byte* row, int64_t width, float* to) {
  const int64_t stride = byte_stride(tensor, -1);
  if (stride == size_of(tensor.dtype) && width >= kNarrowRow)
    return convert_row(tensor.dtype, row, DType::fp32, to, width);
  visit_float(tensor.dtype, [&]<class T>(T) {
    for (int64_t d = 0; d < width; ++d)
      to[d] = to_float(*reinterpret_cast<const T*>(row + d * stride));
  });
}

inline void read_floats(const Tensor& tensor, const std::byte* row, float* to) {
  read_floats(tensor, row, tensor.shape[-1], to);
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
