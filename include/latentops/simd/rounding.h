// Rounding of fp32 lanes to narrower floats, for formats that the CPU has no instruction for.
// Each result is in the low bits of its 32-bit lane.
#pragma once

#include <bit>

#include "latentops/simd/target.h"

LATENTOPS_ISA_BEGIN

// Each instruction set's file defines these. at_most() keeps a NaN in `value`.
LATENTOPS_INLINE Vec fma(Vec a, Vec b, Vec c);
LATENTOPS_INLINE Vec at_most(Vec value, Vec limit);

LATENTOPS_INLINE Words round_number_to_bf16(Vec value) {
  const auto bits = Words(value);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

LATENTOPS_INLINE Words round_to_bf16(Vec value) {
  return value == value ? round_number_to_bf16(value) : Words(value) >> 16 | 0x7fff;
}

// The code of |value| in T. NaN gives a number above every code, which saturates to T's NaN.
//
// Adding 2^(e + 23 - mantissa bits) to a magnitude of exponent e makes the adder round it to T's
// precision, and leaves T's significand in the low bits. Holding e at T's smallest normal exponent
// gives the subnormals.
template <class T>
LATENTOPS_INLINE Ints round_magnitude(Vec value) {
  constexpr int kDropped = 23 - T::kMantissaBits;
  constexpr int32_t kSmallest = 128 - T::kBias;
  constexpr auto kLimit =
      std::bit_cast<float>((T::kOverflowCode << kDropped) + ((kSmallest - 1) << 23));
  const Vec magnitude = at_most(Vec(Ints(value) & 0x7fffffff), splat(kLimit));
  const Ints exponent = Ints(magnitude) & 0x7f800000;
  const Ints smallest = Ints{} + (kSmallest << 23);
  const auto sum =
      Words(fma(Vec(exponent > smallest ? exponent : smallest), splat(1 << kDropped), magnitude));
  const Words significand = sum & ((4U << T::kMantissaBits) - 1);
  return Ints((sum >> kDropped) + significand - ((kSmallest + kDropped) << T::kMantissaBits));
}

LATENTOPS_ISA_END
