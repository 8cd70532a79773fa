// RMSNorm of one row, by a team of threads.
#pragma once

#include <cstddef>

#include "rows/cuda/rows.h"

namespace latentops::cuda {

// 1 / rms, as a product, since it may be out of fp32's range when no result is.
struct Factors {
  float first = 1;
  float second = 1;
};

class RmsNorm {
 public:
  RmsNorm() = default;
  RmsNorm(const Tensor& gamma, double epsilon)
      : gamma_(TensorRows(gamma, gamma.shape)),
        weights_(static_cast<const std::byte*>(gamma.data)),
        epsilon_(epsilon),
        narrow_epsilon_(static_cast<float>(std::min(epsilon, 0x1p127))),
        share_(gamma_.width > 0 ? 1 / static_cast<float>(gamma_.width) : 0) {}

  __device__ explicit operator bool() const { return static_cast<bool>(gamma_); }

  // A Team is like HalfWarp.
  template <class Team>
  __device__ Factors measure(const Rows& x, const std::byte* row) const {
    CarefulSum total;
    for (int column = kOctet * Team::member(); column < x.width; column += kOctet * Team::kSize) {
      float squares = 0;
      const Octet octet = x.load(row, column);
#pragma unroll
      for (const float value : octet.values) squares = fmaf(value, value, squares);
      total.add(squares);
    }
    const float mean = fmaf(Team::sum(total.value()), share_, narrow_epsilon_);
    // Squares that underflowed are each below 2^-126, so they cannot matter to a mean of 2^-100.
    if (mean >= 0x1p-100F && mean <= 0x1p120F) return {1 / sqrtf(mean), 1};
    return measure_in_double<Team>(x, row);
  }

  __device__ Octet apply(const Octet& x, int column, Factors factors) const {
    return x * factors.first * factors.second * gamma_.load(weights_, column);
  }

 private:
  template <class Team>
  [[gnu::noinline]] __device__ Factors measure_in_double(const Rows& x,
                                                         const std::byte* row) const {
    double total = 0;
#pragma unroll 1
    for (int column = Team::member(); column < x.width; column += Team::kSize) {
      const double value = x.value(row, column);
      total += value * value;
    }
    const double root = 1 / sqrt(sqrt(Team::sum(total) / x.width + epsilon_));
    // A row of zeros stays zeros under any positive epsilon, however small.
    const auto factor = static_cast<float>(root > 0x1p127 && root < kWideInfinity ? 0x1p127 : root);
    return {factor, factor};
  }

  Rows gamma_;
  const std::byte* weights_ = nullptr;
  double epsilon_ = 0;
  float narrow_epsilon_ = 0;
  float share_ = 0;
};

}  // namespace latentops::cuda
