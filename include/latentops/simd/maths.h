// exp, log, tanh, erf and sigmoid of a Real. Each takes all of fp32, with its infinities and
// subnormal numbers, and keeps a NaN. The polynomials are minimax fits.
#pragma once

#include <numbers>

#include "latentops/numbers.h"
#include "latentops/simd/real.h"

LATENTOPS_ISA_BEGIN

// Floats of this size are whole numbers. So adding it rounds a small number to a whole one, which
// is then in the sum's low bits.
inline constexpr float kRounder = 0x1.8p23F;
inline constexpr float kLog2E = std::numbers::log2e_v<float>;
// ln 2 in two parts. The first has so few bits that its product with any exponent is exact.
inline constexpr float kLn2High = 0x1.62e4p-1F;  // NOLINT(modernize-use-std-numbers)
inline constexpr float kLn2Low = 0x1.7f7d1cp-20F;

// By Horner's rule, from the highest power down.
template <class... Lower>
LATENTOPS_INLINE Real polynomial(Real x, Real highest, Lower... lower) {
  ((highest = fma(highest, x, lower)), ...);
  return highest;
}

LATENTOPS_INLINE Real low_bits_as_exponent(Real x) {
  LATENTOPS_EACH_CHAIN(Real, LATENTOPS_BITS(Vec, LATENTOPS_BITS(Words, x.v[i]) << 23));
}

// `size` is not negative.
LATENTOPS_INLINE Real with_sign_of(Real x, Real size) {
  LATENTOPS_EACH_CHAIN(Real, LATENTOPS_BITS(Vec, (LATENTOPS_BITS(Words, x.v[i]) & 0x80000000) |
                                                     LATENTOPS_BITS(Words, size.v[i])));
}

// kTimes * exp(kSign * x) = 2^whole * (kTimes + r * slope), where r is what is left of x after a
// multiple of ln 2, and is at most ln 2 / 2 in size. The sign and the factor go into the constants.
template <int kSign = 1, int kTimes = 1>
struct Exponential {
  static constexpr float kOdd = kSign * kTimes;  // for the odd powers of r

  // For |x| up to 104. The low bits of `shifted` hold whole + bias.
  LATENTOPS_INLINE Exponential(Real x, float bias)
      : shifted(fma(x, kSign * kLog2E, kRounder + bias)),
        whole(shifted - (kRounder + bias)),
        r(fma(whole, -kSign * kLn2Low, fma(whole, -kSign * kLn2High, x))),
        slope(polynomial(r, kTimes * 1.38145177e-3F, kOdd * 8.36875603e-3F, kTimes * 4.16683918e-2F,
                         kOdd * 0.166665203F, kTimes * 0.499999934F, kOdd)) {}

  // The second factor. Its polynomial is within 4e-9.
  LATENTOPS_INLINE Real of_remainder() const { return fma(slope, r, kTimes); }

  Real shifted;
  Real whole;
  Real r;
  Real slope;
};

struct Binade {
  Real mantissa;  // from sqrt(1/2) to sqrt(2)
  Real exponent;
};

// x = mantissa * 2^exponent, for a positive, normal x.
LATENTOPS_INLINE Binade binade_of(Real x) {
  constexpr uint32_t kRootOfHalf = 0x3f3504f3;
  constexpr uint32_t kOne = 0x3f800000;
  constexpr uint32_t kRounderBits = 0x4b400000;
  Binade parts;
  LATENTOPS_FOR_EACH_CHAIN {
    // The sum carries into the exponent just where the mantissa passes sqrt(2).
    const Words moved = LATENTOPS_BITS(Words, x.v[i]) + (kOne - kRootOfHalf);
    parts.mantissa.v[i] = LATENTOPS_BITS(Vec, (moved & 0x7fffff) + kRootOfHalf);
    parts.exponent.v[i] = LATENTOPS_BITS(Vec, (moved >> 23) + kRounderBits) - (kRounder + 127);
  }
  return parts;
}

namespace kit {

// Computed as (2 exp(r)) * 2^(n - 1), since 2^128 would overflow. That makes results below 2^-125.5
// zero, and none subnormal, over which some CPUs take a hundred cycles.
LATENTOPS_INLINE Real exp(Real x) {
  const Exponential<1, 2> e(within(x, -87.3F, 89), 127 - 1);
  return e.of_remainder() * low_bits_as_exponent(e.shifted);
}

LATENTOPS_INLINE Real log(Real x) {
  const Mask is_subnormal = x < 0x1p-126F;
  const Binade parts = binade_of(where(is_subnormal, x * 0x1p23F, x));
  const Real exponent = parts.exponent - where(is_subnormal, 23, 0);
  const Real f = parts.mantissa - 1;
  // log(1 + f) = f + f^2 * rest.
  const Real rest =
      polynomial(f, 0.0674664602F, -0.116756611F, 0.11888165F, -0.124055877F, 0.142195523F,
                 -0.166679963F, 0.200021192F, -0.250000089F, 0.333333135F, -0.5F);
  const Real usual = fma(exponent, kLn2High, f + fma(f * f, rest, exponent * kLn2Low));
  const Real at_an_edge = where(x == 0, -kInfinity, where(x < 0, __builtin_nanf(""), x));
  return where(x > 0 && x < kInfinity, usual, at_an_edge);
}

// m / (m + 2), where m = exp(2|x|) - 1 is found without subtracting nearly equal numbers.
LATENTOPS_INLINE Real tanh(Real x) {
  const Exponential<> e(at_most(abs(x), 10) * 2, 127);
  const Real scale = low_bits_as_exponent(e.shifted);
  const Real m = fma(e.r * e.slope, scale, scale - 1);
  return with_sign_of(x, m / (m + 2));
}

// Below 1 it is an odd polynomial. Above, log(1 - erf) is the one that a polynomial fits well.
LATENTOPS_INLINE Real erf(Real x) {
  const Real a = at_most(abs(x), 4);
  const Real excess = polynomial(a * a, 7.8538862e-5F, -8.01020185e-4F, 5.18832868e-3F,
                                 -0.0268538129F, 0.112835854F, -0.37612626F, 0.128379166F);
  const Real log_of_tail = polynomial(a, 1.85574245e-4F, -2.93960981e-3F, 0.0218053292F,
                                      -0.103037387F, -0.638225675F, -1.12704003F, -3.53715324e-4F);
  const Exponential<> tail(log_of_tail, 127);
  const Real far = fma(tail.of_remainder(), -low_bits_as_exponent(tail.shifted), 1);
  return with_sign_of(x, where(a < 1, fma(a, excess, a), far));
}

// 1 / (1 + exp(-x)), with both parts times 2^-64 so that the exponential cannot overflow.
LATENTOPS_INLINE Real sigmoid(Real x) {
  const Exponential<-1> e(within(x, -104, 20), 127 - 64);
  return 0x1p-64F / fma(e.of_remainder(), low_bits_as_exponent(e.shifted), 0x1p-64F);
}

}  // namespace kit

LATENTOPS_ISA_END
