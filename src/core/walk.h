// Walks over strided tensors in row-major order.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "latentops/tensor.h"

namespace latentops {

// In bytes, for an axis counted from the end (-1 is the last). 0 where the tensor broadcasts.
inline int64_t byte_stride(const Tensor& tensor, int axis) {
  if (axis < -tensor.rank() || tensor.shape[axis] == 1) return 0;
  return tensor.strides[axis] * size_of(tensor.dtype);
}

// Steps through the rows of kCount tensors together. All broadcast to the shape of the first.
template <size_t kCount>
class RowWalk {
 public:
  RowWalk(const std::array<const Tensor*, kCount>& tensors, int64_t first_row) {
    for (int from_end = -2; from_end >= -tensors[0]->rank(); --from_end) {
      Axis axis{.size = tensors[0]->shape[from_end]};
      for (size_t t = 0; t < kCount; ++t) axis.strides[t] = byte_stride(*tensors[t], from_end);
      if (axis.size > 1) add(axis);
    }
    for (size_t t = 0; t < kCount; ++t) rows_[t] = static_cast<std::byte*>(tensors[t]->data);
    for (int a = 0; first_row > 0 && a < rank_; ++a) {
      move(axes_[a], first_row % axes_[a].size);
      first_row /= axes_[a].size;
    }
  }

  std::byte* row(size_t tensor) const { return rows_[tensor]; }

  // The next run() rows, this one included, lie stride() bytes apart.
  int64_t run() const { return axes_[0].size - axes_[0].position; }
  int64_t stride(size_t tensor) const { return axes_[0].strides[tensor]; }

  // By at most run() rows.
  void advance(int64_t count) {
    for (int a = 0; a < rank_; ++a, count = 1) {
      Axis& axis = axes_[a];
      if (axis.position + count < axis.size) return move(axis, count);
      move(axis, -axis.position);
    }
  }

 private:
  struct Axis {
    int64_t size = 1;
    int64_t position = 0;
    std::array<int64_t, kCount> strides{};
  };

  // An axis that continues the last one in every tensor only lengthens it.
  void add(const Axis& outer) {
    bool continues = rank_ > 0;
    for (size_t t = 0; continues && t < kCount; ++t) {
      continues = outer.strides[t] == axes_[rank_ - 1].strides[t] * axes_[rank_ - 1].size;
    }
    if (continues) {
      axes_[rank_ - 1].size *= outer.size;
    } else {
      axes_[rank_++] = outer;
    }
  }

  void move(Axis& axis, int64_t steps) {
    axis.position += steps;
    for (size_t t = 0; t < kCount; ++t) rows_[t] += steps * axis.strides[t];
  }

  std::array<std::byte*, kCount> rows_;
  std::array<Axis, kMaxRank> axes_;  // innermost first
  int rank_ = 0;
};

inline bool is_dense(const Tensor& tensor) {
  int64_t stride = 1;
  for (int axis = tensor.rank() - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != stride) return false;
    stride *= tensor.shape[axis];
  }
  return true;
}

// Entry i, or (i, j), of an int32 or int64 tensor.
inline int64_t index_at(const Tensor& index, int64_t i, int64_t j = 0) {
  const int64_t offset = i * index.strides[0] + j * index.strides[1];
  return index.dtype == DType::int32 ? static_cast<const int32_t*>(index.data)[offset]
                                     : static_cast<const int64_t*>(index.data)[offset];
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
