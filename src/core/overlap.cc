#include "core/overlap.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>

namespace latentops {
namespace {

// Decides whether sum(stride[i] * x[i]) = target has a solution with 0 <= x[i] <= last[i].
// That is NP-hard in general, but views cut from one array leave two or three candidates an axis.
class StrideEquation {
 public:
  void add(int64_t stride, int64_t last) {
    if (last == 0 || stride == 0) return;
    int at = count_++;
    for (; at > 0 && terms_[at - 1].stride > std::abs(stride); --at) terms_[at] = terms_[at - 1];
    terms_[at] = {.stride = std::abs(stride), .last = last};
  }

  Overlap solve(int64_t target) {
    merge();
    for (int i = 1; i < count_; ++i) {
      terms_[i].reach_below = terms_[i - 1].reach_below + terms_[i - 1].stride * terms_[i - 1].last;
    }
    return search(count_ - 1, target);
  }

 private:
  struct Term {
    int64_t stride = 0;
    int64_t last = 0;
    int64_t reach_below = 0;  // the largest sum of the terms with smaller strides
  };

  // A term that continues a smaller one without a gap only lengthens it.
  void merge() {
    int kept = 0;
    for (int i = 0; i < count_; ++i) {
      const Term term = terms_[i];
      Term* below = kept > 0 ? &terms_[kept - 1] : nullptr;
      if (below != nullptr && term.stride <= below->stride * (below->last + 1) &&
          term.stride % below->stride == 0) {
        below->last += term.last * (term.stride / below->stride);
      } else {
        terms_[kept++] = term;
      }
    }
    count_ = kept;
  }

  // The terms from i up to `top` make multiples of their gcd, so those below must make the rest.
  bool remainders_fit(int top, int64_t target) const {
    int64_t divisor = 0;
    for (int i = top; i >= 0; --i) {
      divisor = std::gcd(divisor, terms_[i].stride);
      if (target % divisor > terms_[i].reach_below) return false;
    }
    return true;
  }

  Overlap search(int top, int64_t target) {
    if (top < 0 || target <= 0) return target == 0 ? Overlap::yes : Overlap::no;
    if (!remainders_fit(top, target)) return Overlap::no;
    const Term& term = terms_[top];
    for (int64_t x = std::min(term.last, target / term.stride);
         x >= 0 && target - x * term.stride <= term.reach_below; --x) {
      if (--steps_left_ < 0) return Overlap::undecided;
      const Overlap found = search(top - 1, target - x * term.stride);
      if (found != Overlap::no) return found;
    }
    return Overlap::no;
  }

  std::array<Term, 2 * kMaxRank + 1> terms_;  // by rising stride
  int count_ = 0;
  int steps_left_ = 1 << 18;
};

// True if each axis steps over all that the later axes cover, as in any slice of a dense array.
bool axes_nest(const Tensor& tensor) {
  int64_t covered = 0;
  for (int axis = tensor.rank() - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] == 1) continue;
    const int64_t stride = std::abs(tensor.strides[axis]);
    if (stride <= covered) return false;
    covered += stride * (tensor.shape[axis] - 1);
  }
  return true;
}

}  // namespace

std::optional<Extent> extent_of(const Tensor& tensor) {
  const int64_t element = size_of(tensor.dtype);
  int64_t count = 1;  // Axes of size 0 are left out, so that every partial product is safe too.
  int64_t below = 0;
  int64_t above = 0;
  bool empty = false;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    const int64_t size = tensor.shape[axis];
    if (size == 1) continue;
    const int64_t stride = tensor.strides[axis];
    if (size < 0 || stride < -kMaxSpan || stride > kMaxSpan) return std::nullopt;
    if (size == 0) {
      empty = true;
      continue;
    }
    int64_t reach = 0;
    if (__builtin_mul_overflow(count, size, &count) || count > kMaxSpan ||
        __builtin_mul_overflow(std::abs(stride) * element, size - 1, &reach) || reach > kMaxSpan) {
      return std::nullopt;
    }
    (stride < 0 ? below : above) += reach;
  }
  if (below + above > kMaxSpan) return std::nullopt;
  if (empty) return Extent{};
  const auto first = reinterpret_cast<uintptr_t>(tensor.data);
  return Extent{.begin = first - below, .end = first + above + element};
}

// A byte of a, counted up from its lowest, is a byte of b, counted down from its highest.
Overlap overlap(const Tensor& a, const Tensor& b) {
  const Extent in_a = extent_of(a).value_or(Extent{});
  const Extent in_b = extent_of(b).value_or(Extent{});
  if (!in_a.meets(in_b)) return Overlap::no;
  StrideEquation equation;
  for (const Tensor* tensor : {&a, &b}) {
    const int64_t element = size_of(tensor->dtype);
    equation.add(1, element - 1);
    for (int axis = 0; axis < tensor->rank(); ++axis) {
      if (tensor->shape[axis] == 1) continue;  // Its stride may be anything.
      equation.add(tensor->strides[axis] * element, tensor->shape[axis] - 1);
    }
  }
  return equation.solve(static_cast<int64_t>(in_b.end - 1 - in_a.begin));
}

// Two positions meet if their difference d is not zero and sum(stride[i] * d[i]) = 0. Let `lead`
// be the first axis where they differ: there d is in [1, last], and after it in [-last, last].
Overlap self_overlap(const Tensor& tensor) {
  if (tensor.elements() == 0 || axes_nest(tensor)) return Overlap::no;
  for (int lead = 0; lead < tensor.rank(); ++lead) {
    if (tensor.shape[lead] == 1) continue;
    StrideEquation equation;
    equation.add(tensor.strides[lead], tensor.shape[lead] - 2);
    int64_t target = -std::abs(tensor.strides[lead]);
    for (int axis = lead + 1; axis < tensor.rank(); ++axis) {
      if (tensor.shape[axis] == 1) continue;
      equation.add(tensor.strides[axis], 2 * (tensor.shape[axis] - 1));
      target += std::abs(tensor.strides[axis]) * (tensor.shape[axis] - 1);
    }
    if (const Overlap found = equation.solve(target); found != Overlap::no) return found;
  }
  return Overlap::no;
}

}  // namespace latentops
