// Which bytes a strided view touches.
#pragma once

#include <cstdint>
#include <optional>

#include "latentops/tensor.h"

namespace latentops {

// No tensor has more elements, or spans more bytes. Sums of a few such numbers cannot overflow.
inline constexpr int64_t kMaxSpan = int64_t{1} << 56;

// From a view's lowest byte to just past its highest. Both are 0 for an empty view.
struct Extent {
  uintptr_t begin = 0;
  uintptr_t end = 0;

  bool empty() const { return begin == end; }
  bool meets(const Extent& other) const { return begin < other.end && other.begin < end; }
};

// Nothing if a size is negative, or if the sizes or strides pass kMaxSpan.
std::optional<Extent> extent_of(const Tensor& tensor);

// The answers are exact, so interleaved views are told apart. Strides that would take more than a
// few milliseconds to settle give `undecided`. The tensors must have extents.
enum class Overlap { no, yes, undecided };
Overlap overlap(const Tensor& a, const Tensor& b);
Overlap self_overlap(const Tensor& tensor);

}  // namespace latentops
