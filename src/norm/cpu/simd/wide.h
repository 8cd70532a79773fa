// Vectors of float64.
#pragma once

#include "cpu/simd/simd.h"

LATENTOPS_ISA_BEGIN

using Wide = double __attribute__((vector_size(kVectorBytes)));
using Narrow = float __attribute__((vector_size(kVectorBytes / 2)));
inline constexpr int64_t kWideLanes = kLanes / 2;

LATENTOPS_INLINE Wide load_wide(const float* from) {
  return __builtin_convertvector(load_as<Narrow>(from), Wide);
}
LATENTOPS_INLINE void store_narrow(float* to, Wide values) {
  store(to, __builtin_convertvector(values, Narrow));
}
LATENTOPS_INLINE void add_to(double* sums, Wide terms) { store(sums, load_as<Wide>(sums) + terms); }

LATENTOPS_INLINE double total_of(Wide sums) {
  double total = 0;
  for (int lane = 0; lane < kWideLanes; ++lane) total += sums[lane];
  return total;
}

// Normalises a padded buffer in place, and returns 1 / deviation. No square overflows in float64,
// and with the first value taken away, no variance cancels. The padding becomes zeros.
[[gnu::noinline]] inline double normalise_widely(float* x, int64_t size, bool centres,
                                                 double epsilon) {
  const double pivot = centres ? x[0] : 0;
  const int64_t padded = (size + kWideLanes - 1) & -kWideLanes;
  for (int64_t d = size; d < padded; ++d) x[d] = static_cast<float>(pivot);
  Wide sums{};
  Wide squares{};
  for (int64_t d = 0; d < size; d += kWideLanes) {
    const Wide value = load_wide(x + d) - pivot;
    sums += value;
    squares += value * value;
  }
  const double mean = centres ? total_of(sums) / static_cast<double>(size) : 0;
  const double factor =
      1 / __builtin_sqrt(total_of(squares) / static_cast<double>(size) - mean * mean + epsilon);
  for (int64_t d = 0; d < size; d += kWideLanes)
    store_narrow(x + d, (load_wide(x + d) - pivot - mean) * factor);
  for (int64_t d = size; d < padded; ++d) x[d] = 0;
  return factor;
}

LATENTOPS_ISA_END
