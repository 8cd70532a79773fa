// Walks over strided tensors in row-major order.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "latentops/loops.h"

namespace latentops {

// Entry i, or (i, j), of an int32 or int64 tensor. The read is volatile, so that a value that has
// been checked is not read again from memory that another thread may be writing.
inline int64_t index_at(const Tensor& index, int64_t i, int64_t j = 0) {
  const int64_t offset = i * index.strides[0] + j * index.strides[1];
  return index.dtype == DType::int32 ? static_cast<const volatile int32_t*>(index.data)[offset]
                                     : static_cast<const volatile int64_t*>(index.data)[offset];
}

// Calls visit(value) for every element.
template <class T, class Visit>
void for_each_element(const Tensor& tensor, Visit visit) {
  const int64_t count = tensor.elements();
  if (count == 0) return;
  if (is_dense(tensor)) {
    for (int64_t i = 0; i < count; ++i) visit(static_cast<const T*>(tensor.data)[i]);
    return;
  }
  RowWalk<1> walk({&tensor}, 0);
  for (int64_t done = 0; done < count; done += tensor.shape[-1], walk.advance(1)) {
    const auto* row = reinterpret_cast<const T*>(walk.row(0));
    for (int64_t i = 0; i < tensor.shape[-1]; ++i) visit(row[i * tensor.strides[-1]]);
  }
}

// The same for an int32 or int64 tensor.
template <class Visit>
void for_each_index(const Tensor& index, Visit visit) {
  if (index.dtype == DType::int32) {
    for_each_element<int32_t>(index, visit);
  } else {
    for_each_element<int64_t>(index, visit);
  }
}

}  // namespace latentops
