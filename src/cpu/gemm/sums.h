// The two orders in which kernels keep gemm_tn's sums, and how each is combined and unpacked.
#pragma once

#include "cpu/gemm.h"
#include "cpu/simd/transpose.h"

LATENTOPS_ISA_BEGIN

// Divides by way of the reciprocal. Where the divisor is 0 the result is 0, even if the sum is NaN.
struct Divide {
  LATENTOPS_INLINE explicit Divide(Vec divisor) : factor(1 / divisor), kept(divisor != 0) {}
  LATENTOPS_INLINE Vec operator()(Vec sum) const { return Vec(Ints(sum * factor) & kept); }

  Vec factor;
  Ints kept;
};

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

  static void unpack(gemm::Sums sums, const float* divisor, int n, int64_t m, float* to,
                     int64_t pitch) {
    for (int lane = 0; lane < n; lane += kLanes) {
      const Divide divide(load(divisor + lane));
      for (int64_t row = 0; row < m; row += kLanes) {
        Vec square[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i)
          square[i] = divide(load(sums.data + (row + i) * sums.width + lane));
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

  static void unpack(gemm::Sums sums, const float* divisor, int n, int64_t m, float* to,
                     int64_t pitch) {
    for (int row = 0; row < n; ++row) {
      const float* const from = sums.data + row * sums.pitch;
      const Divide divide(splat(divisor[row]));
      for (int64_t at = 0; at < m; at += kLanes)
        store(to + row * pitch + at, divide(load(from + at)));
    }
  }
};

LATENTOPS_ISA_END
