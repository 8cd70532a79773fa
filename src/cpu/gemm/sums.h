// The two orders in which kernels keep gemm_tn's sums, and how each is combined and unpacked.
#pragma once

#include "cpu/gemm.h"
#include "cpu/simd/transpose.h"

LATENTOPS_ISA_BEGIN

// Where the factor is 0 the result is 0, even if the sum is NaN.
LATENTOPS_INLINE Vec times_or_zero(Vec sum, Vec factor) {
  return Vec(Ints(sum * factor) & (factor != 0));
}

// [m][width]: n lies in the lanes.
struct SumsInLanes {
  static void combine(gemm::Sums total, const float* keep, gemm::Sums other, const float* take,
                      int /*n*/, int64_t m) {
    float* to = total.data;
    const float* from = other.data;
    for (int64_t row = 0; row < m; ++row) {
      for (int lane = 0; lane < total.width; lane += kLanes, to += kLanes, from += kLanes)
        store(to, fma(load(from), load(take + lane), load(to) * load(keep + lane)));
    }
  }

  static void unpack(gemm::Sums sums, const float* factor, int n, int64_t m, float* to,
                     int64_t pitch) {
    for (int lane = 0; lane < n; lane += kLanes) {
      const Vec factors = load(factor + lane);
      for (int64_t row = 0; row < m; row += kLanes) {
        Vec square[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i)
          square[i] = times_or_zero(load(sums.data + (row + i) * sums.width + lane), factors);
        transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) store(to + (lane + i) * pitch + row, square[i]);
      }
    }
  }
};

// [n][pitch]: m lies in the lanes.
struct SumsInRows {
  static void combine(gemm::Sums total, const float* keep, gemm::Sums other, const float* take,
                      int n, int64_t m) {
    for (int row = 0; row < n; ++row) {
      float* const to = total.data + row * total.pitch;
      const float* const from = other.data + row * other.pitch;
      const Vec kept = splat(keep[row]);
      const Vec taken = splat(take[row]);
      for (int64_t at = 0; at < m; at += kLanes)
        store(to + at, fma(load(from + at), taken, load(to + at) * kept));
    }
  }

  static void unpack(gemm::Sums sums, const float* factor, int n, int64_t m, float* to,
                     int64_t pitch) {
    for (int row = 0; row < n; ++row) {
      const float* const from = sums.data + row * sums.pitch;
      const Vec factors = splat(factor[row]);
      for (int64_t at = 0; at < m; at += kLanes)
        store(to + row * pitch + at, times_or_zero(load(from + at), factors));
    }
  }
};

LATENTOPS_ISA_END
