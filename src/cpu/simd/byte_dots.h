// Arithmetic on bytes, for integer products. The instructions of the extensions are inline
// assembly, so that they need no instruction set of their own: the caller checks the CPU's
// features.
#pragma once

#include <array>

#include "cpu/simd/simd.h"

LATENTOPS_ISA_BEGIN

using Bytes = uint8_t __attribute__((vector_size(kVectorBytes)));
using SignedShorts = int16_t __attribute__((vector_size(kVectorBytes)));

// Every instruction set has these four:
//
//   widen_bytes      one signed byte for each lane
//   look_up_bytes    table[byte], for bytes below 16
//   multiply_pairs   a[2i] * b[2i] + a[2i + 1] * b[2i + 1], for a below 128 and signed b
//   add_pairs        (v[2i] + v[2i + 1]) * kFactor
#if LATENTOPS_VECTOR_BYTES == 64
LATENTOPS_INLINE Ints widen_bytes(const void* from) {
  return Ints(_mm512_cvtepi8_epi32(load_as<__m128i>(from)));
}
LATENTOPS_INLINE Words look_up_bytes(const std::array<uint8_t, 16>& table, Words bytes) {
  return Words(
      _mm512_shuffle_epi8(_mm512_broadcast_i32x4(load_as<__m128i>(&table)), Packed(bytes)));
}
LATENTOPS_INLINE SignedShorts multiply_pairs(Words a, Words b) {
  return SignedShorts(_mm512_maddubs_epi16(Packed(a), Packed(b)));
}
template <int16_t kFactor>
LATENTOPS_INLINE Ints add_pairs(SignedShorts v) {
  return Ints(_mm512_madd_epi16(Packed(v), Packed(SignedShorts{} + kFactor)));
}
#elif LATENTOPS_VECTOR_BYTES == 32
LATENTOPS_INLINE Ints widen_bytes(const void* from) {
  return Ints(_mm256_cvtepi8_epi32(__m128i{load_as<long long>(from), 0}));
}
LATENTOPS_INLINE Words look_up_bytes(const std::array<uint8_t, 16>& table, Words bytes) {
  return Words(
      _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_as<__m128i>(&table)), Packed(bytes)));
}
LATENTOPS_INLINE SignedShorts multiply_pairs(Words a, Words b) {
  return SignedShorts(_mm256_maddubs_epi16(Packed(a), Packed(b)));
}
template <int16_t kFactor>
LATENTOPS_INLINE Ints add_pairs(SignedShorts v) {
  return Ints(_mm256_madd_epi16(Packed(v), Packed(SignedShorts{} + kFactor)));
}
#elif defined(LATENTOPS_ISA_NEON) || defined(LATENTOPS_ISA_NEON_BF16)
LATENTOPS_INLINE Ints widen_bytes(const void* from) {
  return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load_as<uint32_t>(from)))));
}
LATENTOPS_INLINE Words look_up_bytes(const std::array<uint8_t, 16>& table, Words bytes) {
  return Words(vqtbl1q_u8(load_as<uint8x16_t>(&table), uint8x16_t(bytes)));
}
LATENTOPS_INLINE SignedShorts multiply_pairs(Words a, Words b) {
  return vpaddq_s16(vmull_s8(vget_low_s8(int8x16_t(a)), vget_low_s8(int8x16_t(b))),
                    vmull_high_s8(int8x16_t(a), int8x16_t(b)));
}
template <int16_t kFactor>
LATENTOPS_INLINE Ints add_pairs(SignedShorts v) {
  return vpaddlq_s16(v) * kFactor;
}
#else
LATENTOPS_INLINE Ints widen_bytes(const void* from) {
  const auto four = load_as<std::array<int8_t, 4> >(from);
  return Ints{four[0], four[1], four[2], four[3]};
}
// A comparison for each entry, as the baseline of x86-64 cannot shuffle bytes.
LATENTOPS_INLINE Words look_up_bytes(const std::array<uint8_t, 16>& table, Words bytes) {
  Bytes found{};
#pragma GCC unroll 16
  for (uint8_t i = 0; i < 16; ++i) found |= Bytes(Bytes(bytes) == i) & table[i];
  return Words(found);
}
LATENTOPS_INLINE SignedShorts multiply_pairs(Words a, Words b) {
  return SignedShorts(Shorts(a) & 0xff) * (SignedShorts(Shorts(b) << 8) >> 8) +
         SignedShorts(Shorts(a) >> 8) * (SignedShorts(b) >> 8);
}
template <int16_t kFactor>
LATENTOPS_INLINE Ints add_pairs(SignedShorts v) {
  return ((Ints(Words(v) << 16) >> 16) + (Ints(v) >> 16)) * kFactor;
}
#endif

#if LATENTOPS_VECTOR_BYTES > 16
// VNNI: adds to each lane the dot product of its four unsigned bytes of a and signed bytes of b.
LATENTOPS_INLINE Ints vpdpbusd(Words a, Words b, Ints sum) {
#if defined(LATENTOPS_EMULATE_AVX512)
  sum += add_pairs<1>(multiply_pairs(a & 0x0f0f0f0f, b)) +
         add_pairs<16>(multiply_pairs(a >> 4 & 0x0f0f0f0f, b));
#elif LATENTOPS_VECTOR_BYTES == 64
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#endif
  return sum;
}
#elif defined(LATENTOPS_ISA_NEON)
// Adds to each lane the dot product of its four signed bytes of a with word kWord of b.
template <int kWord>
LATENTOPS_INLINE Ints sdot(Words a, Words b, Ints sum) {
  asm(LATENTOPS_ALLOW("dotprod") "sdot %0.4s, %1.16b, %2.4b[%c3]"
      : "+w"(sum)
      : "w"(a), "w"(b), "i"(kWord));
  return sum;
}

// Adds a b^T to a 2 x 2 matrix, where a and b are 2 x 8 signed bytes. All lie row after row.
LATENTOPS_INLINE Ints smmla(Words a, Words b, Ints sum) {
  asm(LATENTOPS_ALLOW("i8mm") "smmla %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
  return sum;
}
#endif

LATENTOPS_ISA_END
