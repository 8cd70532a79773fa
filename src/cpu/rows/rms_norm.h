// The reduction of RMSNorm.
#pragma once

#include <algorithm>
#include <cmath>

#include "cpu/rows.h"
#include "cpu/simd/simd.h"

LATENTOPS_ISA_BEGIN

// The normalised row is x * factor * gamma.
template <class T>
struct Measured {
  const T* x;
  float factor;
};

// Adds the squares of two vectors' worth of values to a running sum.
template <class T, class End>
LATENTOPS_INLINE Vec add_squares(const T* x, int64_t at, End end, Vec sum) {
#if defined(LATENTOPS_ISA_AVX512_BF16)
  if constexpr (std::is_same_v<T, Bf16> && std::is_same_v<End, Whole>) {
    const auto pairs = load_as<Words>(x + at);
    return dot_pairs(pairs, pairs, sum);
  }
#endif
  const Two values = std::is_same_v<T, Bf16> ? load_pairs(x, at, end) : load_two(x, at, end);
  return fma(values.b, values.b, fma(values.a, values.a, sum));
}

static_assert(kRowGroup == 4);

// Lane r is the sum over values [at, end) of row r. Its bits do not depend on the other rows.
template <int kRows, class T>
LATENTOPS_INLINE Four sum_squares(const Rows& rows, int first, int64_t at, int64_t end) {
  Vec sum[kRowGroup] = {};
  for (; at + 2 * kLanes <= end; at += 2 * kLanes) {
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r)
      sum[r] = add_squares(rows.row<T>(first + r), at, Whole{}, sum[r]);
  }
#pragma GCC unroll 4
  for (int r = 0; r < kRows; ++r) {
    if (at < end) sum[r] = add_squares(rows.row<T>(first + r), at, end, sum[r]);
  }
  return sums(sum[0], sum[1], sum[2], sum[3]);
}

// Up to this many values are summed in fp32. Beyond it the error would grow with the width.
inline constexpr int64_t kBlock = 128 * kLanes;

// For a row too large or too small to square in fp32.
template <class T>
[[gnu::cold, gnu::noinline]] Measured<T> rescale(const T* x, int64_t width, double epsilon,
                                                 T* scaled) {
  double total = 0;
  for (int64_t d = 0; d < width; ++d) total += double{to_float(x[d])} * to_float(x[d]);
  const double factor = 1 / std::sqrt(total / static_cast<double>(width) + epsilon);
  if (!std::isnormal(factor)) return {x, static_cast<float>(factor)};
  // Scaling by a power of two loses nothing. Any fp16 row can do without, and might underflow.
  const double power = std::is_same_v<T, Fp16> ? 1 : std::ldexp(1.0, std::ilogb(factor));
  for (int64_t d = 0; d < width; ++d)
    scaled[d] = from_float<T>(static_cast<float>(to_float(x[d]) * power));
  // A row of zeros stays zeros under any positive epsilon, however small.
  return {scaled, static_cast<float>(std::min(factor / power, 0x1p127))};
}

LATENTOPS_INLINE Four mean_squares(Four totals, const StoreJob& job) {
  return totals * (1 / static_cast<float>(job.width)) + static_cast<float>(job.epsilon);
}

// Squares that underflowed are each below 2^-126, so they cannot matter to a mean of 2^-100.
LATENTOPS_INLINE bool any_out_of_range(Four means) {
  return any((means < 0x1p-100F) | (means > 0x1p120F));
}

// The factors of a full group, from its sums of squares. All are 0 if its rows must go one by one.
LATENTOPS_INLINE Four factors_of(Four totals, const StoreJob& job) {
  const Four means = mean_squares(totals, job);
  if (any_out_of_range(means)) [[unlikely]]
    return Four{};
  return 1 / square_root(means);
}

template <class T>
[[gnu::noinline]] Four measure_group(const StoreJob& job, int first) {
  return job.width > kBlock
             ? Four{}
             : factors_of(sum_squares<kRowGroup, T>(job.x, first, 0, job.width), job);
}

// Any row. One that measure_group() accepts gets the same bits here.
template <class T>
[[gnu::noinline]] Measured<T> measure_row(const StoreJob& job, int r) {
  double total = 0;
  for (int64_t at = 0; at < job.width; at += kBlock) {
    total += sum_squares<1, T>(job.x, r, at, std::min(at + kBlock, job.width))[0];
  }
  const Four mean = mean_squares(Four{} + static_cast<float>(total), job);
  if (!any_out_of_range(mean)) return {job.x.row<T>(r), 1 / std::sqrt(mean[0])};
  return rescale(job.x.row<T>(r), job.width, job.epsilon, reinterpret_cast<T*>(job.spare));
}

LATENTOPS_ISA_END
