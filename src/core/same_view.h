#pragma once

#include "latentops/tensor.h"

namespace latentops {

// Whether each element of one lies where that of the other does. Frameworks disagree about the
// stride of an axis of size 1, which makes no difference.
inline bool is_same_view(const Tensor& a, const Tensor& b) {
  if (a.data != b.data || a.dtype != b.dtype || a.shape != b.shape) return false;
  for (int axis = 0; axis < a.rank(); ++axis) {
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

}  // namespace latentops
