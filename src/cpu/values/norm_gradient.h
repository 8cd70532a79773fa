// The backward pass of a norm, in float64, where no square overflows and long sums stay accurate.
#pragma once

#include <cmath>

#include "cpu/simd/simd.h"
#include "cpu/values.h"

LATENTOPS_ISA_BEGIN

using Wide = double __attribute__((vector_size(kVectorBytes)));
using Narrow = float __attribute__((vector_size(kVectorBytes / 2)));
inline constexpr int64_t kWideLanes = kLanes / 2;

LATENTOPS_INLINE Wide load_wide(const float* from) {
  return __builtin_convertvector(load_as<Narrow>(from), Wide);
}

LATENTOPS_INLINE double total_of(Wide sums) {
  double total = 0;
  for (int lane = 0; lane < kWideLanes; ++lane) total += sums[lane];
  return total;
}

// With r = 1 / rms and t = grad * weight, x's gradient is r * (t - x * r^2 * mean(t * x)).
inline void norm_gradient(const NormGradientJob& given) {
  const NormGradientJob job = given;
  Wide squares{};
  Wide products{};
  for (int64_t d = 0; d < job.width; d += kWideLanes) {
    const Wide x = load_wide(job.x + d);
    squares += x * x;
    products += x * (load_wide(job.grad + d) * load_wide(job.weight + d));
  }
  const auto width = static_cast<double>(job.width);
  const double r = 1 / std::sqrt(total_of(squares) / width + job.epsilon);
  const double pull = total_of(products) / width * r * r;
  for (int64_t d = 0; d < job.width; d += kWideLanes) {
    const Wide x = load_wide(job.x + d);
    const Wide grad = load_wide(job.grad + d);
    store(job.weight_sums + d, load_as<Wide>(job.weight_sums + d) + grad * (x * r));
    store(job.grad + d,
          __builtin_convertvector((grad * load_wide(job.weight + d) - x * pull) * r, Narrow));
  }
}

LATENTOPS_ISA_END
