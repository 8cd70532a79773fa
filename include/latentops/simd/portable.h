// The primitives in the compiler's generic vectors, for any CPU.
#pragma once

#include <bit>

#include "latentops/simd/rounding.h"
#include "latentops/simd/target.h"

LATENTOPS_ISA_BEGIN

static_assert(std::endian::native == std::endian::little);

using Octets = uint8_t __attribute__((vector_size(kVectorBytes)));

LATENTOPS_INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
LATENTOPS_INLINE Vec at_most(Vec value, Vec limit) { return limit < value ? limit : value; }
LATENTOPS_INLINE Vec at_least(Vec value, Vec limit) { return limit > value ? limit : value; }
LATENTOPS_INLINE Four fold(Vec v) { return v; }

LATENTOPS_INLINE Vec load(const Bf16* from) {
  const Packed four = {load_as<long long>(from), 0};
  return Vec(shuffle<0, 8, 1, 9, 2, 10, 3, 11>(Shorts{}, Shorts(four)));
}

LATENTOPS_INLINE Vec load(const Fp16* from) {
  const auto bits = Words(load(reinterpret_cast<const Bf16*>(from)));
  const auto shifted = Ints(bits << 1 >> 4);
  const Ints rebiased =
      shifted + (shifted >= 31 << 23 ? Ints{} + (224 << 23) : Ints{} + (112 << 23));
  // A subnormal is read with a leading one, which is then taken away.
  const Vec subnormal = Vec(Words(rebiased) + (1U << 23)) - 0x1p-14F;
  const Vec magnitude = shifted < 1 << 23 ? subnormal : Vec(rebiased);
  return Vec(Words(magnitude) | (bits & 0x80000000));
}

LATENTOPS_INLINE Shorts sign_extend(const int8_t* from) {
  using Eight = int8_t __attribute__((vector_size(8)));
  return __builtin_convertvector(load_as<Eight>(from), Shorts);
}

LATENTOPS_INLINE Vec load(const int8_t* from) {
  return __builtin_convertvector(Ints{from[0], from[1], from[2], from[3]}, Vec);
}

LATENTOPS_INLINE Packed low_shorts(Words a, Words b) {
  return Packed(shuffle<0, 2, 4, 6, 8, 10, 12, 14>(Shorts(a), Shorts(b)));
}

LATENTOPS_INLINE Packed low_bytes(Words a, Words b, Words c, Words d) {
  return Packed(shuffle<0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30>(
      Octets(low_shorts(a, b)), Octets(low_shorts(c, d))));
}

LATENTOPS_INLINE Words clamp(Ints v, int32_t low, int32_t high) {
  v = v < high ? v : Ints{} + high;
  return Words(v > low ? v : Ints{} + low);
}

LATENTOPS_INLINE Packed saturate_to_bytes(Ints a, Ints b, Ints c, Ints d) {
  return low_bytes(clamp(a, -128, 127), clamp(b, -128, 127), clamp(c, -128, 127),
                   clamp(d, -128, 127));
}

LATENTOPS_INLINE Words round_to_fp16(Vec v) {
  return clamp(round_magnitude<Fp16>(v), 0, Fp16::kNanCode) | Words(v) >> 31 << 15;
}

LATENTOPS_INLINE Packed to_fp16(Vec a, Vec b) {
  return low_shorts(round_to_fp16(a), round_to_fp16(b));
}

LATENTOPS_INLINE Packed to_bf16(Vec a, Vec b) {
  return low_shorts(round_to_bf16(a), round_to_bf16(b));
}

// Adding 1.5 * 2^23 rounds to a whole number, and leaves it in the low bits.
LATENTOPS_INLINE Words round_to_int8(Vec v) {
  v = v == v ? v : Vec{};
  v = v < 127 ? v : splat(127);
  return Words((v > -128 ? v : splat(-128)) + 0x1.8p23F);
}

LATENTOPS_INLINE Packed to_int8(Vec a, Vec b, Vec c, Vec d) {
  return low_bytes(round_to_int8(a), round_to_int8(b), round_to_int8(c), round_to_int8(d));
}

LATENTOPS_ISA_END
