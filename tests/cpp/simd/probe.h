// An operator that does whatever a test of latentops/simd.h needs. Its results are `updated`
// tensors, so that a test may give them any shape, or leave one out.
#pragma once

#include <cstdint>
#include <string_view>

#include "latentops/tensor.h"

namespace latentops::test {

enum class Probe : int64_t {
  // first = f(a)
  exp,
  log,
  tanh,
  erf,
  sigmoid,
  sqrt,
  // first = min(a, b), second = max(a, b)
  extremes,
  // first has a bit for each of the six comparisons of a and b, and second for && and || and !
  comparisons,
  // first = a * b + 1, second = |a - b| / 2
  arithmetic,
  // Along rows: first = a * b - the mean of (a + 1), second = the maximum of a * b - 5
  rows,
  // Along rows, where second is read too: first = a + second, second = second + the sum of a
  running_sum,
};

struct ProbeArgs {
  static constexpr std::string_view kName = "simd_probe";

  Tensor a{};
  Tensor b{};
  Tensor first{};
  Tensor second{};
  int64_t probe = 0;
  bool in_place = false;  // `first` stands for `a` too
};

}  // namespace latentops::test
