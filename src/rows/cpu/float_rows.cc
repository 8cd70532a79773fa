#include "rows/cpu/float_rows.h"

#include <cstring>

#include "core/walk.h"
#include "cpu/streaming.h"
#include "latentops/numbers.h"

namespace latentops::cpu {

StoreMode store_mode(bool would_pay, uint64_t address_bits, int64_t alignment) {
  if (!should_stream(would_pay) || address_bits % 16 != 0) return StoreMode::cached;
  return address_bits % alignment == 0 ? StoreMode::stream : StoreMode::stream_16;
}

StoreMode output_mode(const Tensor& out) {
  const int64_t size = size_of(out.dtype);
  if (out.shape[-1] * size % kLineBytes != 0) return StoreMode::cached;
  auto bits = reinterpret_cast<uintptr_t>(out.data);
  for (int axis = -out.rank(); axis < -1; ++axis) bits |= byte_stride(out, axis);
  return store_mode(out.elements() * size >= kStreamOutputFrom, bits);
}

void fill_table(const Tensor& tensor, int64_t length, float* table) {
  const int64_t given = tensor.elements();
  if (length == 0) return;
  if (is_dense(tensor)) {
    convert_row(tensor.dtype, tensor.data, DType::fp32, table, given);
  } else {
    visit_float(tensor.dtype, [&]<class T>(T) {
      for_each_element<T>(tensor, [next = table](T value) mutable { *next++ = to_float(value); });
    });
  }
  for (int64_t filled = given; filled < length; filled *= 2) {
    std::copy_n(table, std::min(filled, length - filled), table + filled);
  }
}

Rows RowReader::gather(const std::byte* first, int count, const int64_t* numbers) const {
  visit_float(type_, [&]<class T>(T) {
    T* dense = reinterpret_cast<T*>(dense_);
    for (int r = 0; r < count; ++r, dense += width_) {
      const std::byte* row = first + (numbers != nullptr ? numbers[r] : r) * row_stride_;
      if (is_dense()) {
        std::copy_n(reinterpret_cast<const T*>(row), width_, dense);
        continue;
      }
      for (int64_t d = 0; d < width_; ++d)
        dense[d] = *reinterpret_cast<const T*>(row + d * value_stride_);
    }
  });
  return {.data = dense_, .stride = width_ * size_of(type_), .count = count};
}

}  // namespace latentops::cpu
