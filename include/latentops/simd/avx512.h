// The primitives in AVX-512 (F, BW, DQ and VL), with or without its BF16 extension.
#pragma once

#include <immintrin.h>

#include "latentops/simd/memory.h"
#include "latentops/simd/rounding.h"
#include "latentops/simd/target.h"

LATENTOPS_ISA_BEGIN

inline constexpr Words kLaneNumbers = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

LATENTOPS_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
LATENTOPS_INLINE Vec at_most(Vec value, Vec limit) { return _mm512_min_ps(limit, value); }
LATENTOPS_INLINE Vec at_least(Vec value, Vec limit) { return _mm512_max_ps(limit, value); }
LATENTOPS_INLINE Vec square_root(Vec v) { return _mm512_sqrt_ps(v); }

LATENTOPS_INLINE bool any_nan(Vec a, Vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_UNORD_Q) != 0; }

LATENTOPS_INLINE Four fold(Vec v) {
  const __m256 eight = _mm512_castps512_ps256(v) + _mm512_extractf32x8_ps(v, 1);
  return _mm256_castps256_ps128(eight) + _mm256_extractf128_ps(eight, 1);
}

// Two neighbouring words, in every two lanes.
LATENTOPS_INLINE Vec splat_two_words(const void* from) {
  using Longs [[gnu::vector_size(kVectorBytes)]] = uint64_t;
  return Vec(Longs{} + load_as<uint64_t>(from));
}

// A vector's even words, each twice, and its odd ones. From memory these instructions are mere
// loads. A compiler would load once and shuffle twice, on a port that Intel's multiply-adds need.
LATENTOPS_INLINE Two load_each_twice(const float* from) {
#if defined(LATENTOPS_EMULATE_AVX512)
  const auto v = load_as<Vec>(from);
  return {shuffle<0, 0, 2, 2, 4, 4, 6, 6, 8, 8, 10, 10, 12, 12, 14, 14>(v, v),
          shuffle<1, 1, 3, 3, 5, 5, 7, 7, 9, 9, 11, 11, 13, 13, 15, 15>(v, v)};
#else
  const auto& bytes = *reinterpret_cast<const std::byte(*)[kVectorBytes]>(from);
  Vec even;
  Vec odd;
  asm("vmovsldup %1, %0" : "=v"(even) : "m"(bytes));
  asm("vmovshdup %1, %0" : "=v"(odd) : "m"(bytes));
  return {even, odd};
#endif
}

LATENTOPS_INLINE __m256i load_half_vector(const void* from) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}

LATENTOPS_INLINE Vec load(const Fp16* from) { return _mm512_cvtph_ps(load_half_vector(from)); }

// One permutation moves 16 values to the high halves of the lanes, and zeroes the low halves.
LATENTOPS_INLINE Vec widen_bf16(Packed values, uint32_t first) {
  return Vec(
      _mm512_maskz_permutexvar_epi16(0xaaaaaaaa, Packed((kLaneNumbers + first) << 16), values));
}

LATENTOPS_INLINE Vec load(const Bf16* from) {
  return widen_bf16(_mm512_castsi256_si512(load_half_vector(from)), 0);
}

LATENTOPS_INLINE Two load_two(const Bf16* from, int64_t at, Whole /*end*/) {
  const Packed values = in_register(load_as<Packed>(from + at));
  return {widen_bf16(values, 0), widen_bf16(values, kLanes)};
}

LATENTOPS_INLINE Shorts sign_extend(const int8_t* from) {
  return Shorts(_mm512_cvtepi8_epi16(load_half_vector(from)));
}

LATENTOPS_INLINE Vec load(const int8_t* from) {
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load_as<__m128i>(from)));
}

LATENTOPS_INLINE Packed to_fp16(Vec a, Vec b) {
  return _mm512_inserti64x4(_mm512_castsi256_si512(_mm512_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT)),
                            _mm512_cvtps_ph(b, _MM_FROUND_TO_NEAREST_INT), 1);
}

#if defined(LATENTOPS_ISA_AVX512_BF16)
LATENTOPS_INLINE Packed to_bf16(Vec a, Vec b) { return Packed(_mm512_cvtne2ps_pbh(b, a)); }

LATENTOPS_INLINE Vec dot_pairs(Words a, Words b, Vec sum) {
#if defined(__clang__) && __clang_major__ < 18
  b = in_register(b);  // Clang 16 and 17 crash if they see that these lanes are a broadcast.
#endif
  return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
}
#else
// Half 0 (low) or 1 (high) of each lane of a, then of b.
LATENTOPS_INLINE Packed halves(Words a, Words b, uint32_t half) {
  const Words picks = kLaneNumbers * 0x00040004 + 0x00020000 + half * 0x00010001;
  return _mm512_permutex2var_epi16(Packed(a), Packed(picks), Packed(b));
}

// Rounds 32 values at once: up if the low half is over one half, or just that and the high is odd.
LATENTOPS_INLINE Packed round_high_halves(Packed high, Packed low) {
  const Packed one = _mm512_set1_epi16(1);
  const __mmask32 up = _mm512_cmpgt_epu16_mask(low | (high & one), _mm512_set1_epi16(INT16_MIN));
  return _mm512_mask_add_epi16(high, up, high, one);
}

LATENTOPS_INLINE Packed to_bf16(Vec a, Vec b) {
  if (any_nan(a, b)) [[unlikely]] {
    return halves(round_to_bf16(a), round_to_bf16(b), 0);
  }
  return round_high_halves(halves(Words(a), Words(b), 1), halves(Words(a), Words(b), 0));
}

LATENTOPS_INLINE Packed to_bf16_pairs(Vec even, Vec odd) {
  return round_high_halves(Packed(Words(even) >> 16 | (Words(odd) & 0xffff0000)),
                           Packed((Words(even) & 0xffff) | Words(odd) << 16));
}
#endif

// The pack instructions work within 128-bit quarters, so a permutation follows them.
LATENTOPS_INLINE Packed saturate_to_bytes(Ints a, Ints b, Ints c, Ints d) {
  const __m512i mixed = _mm512_packs_epi16(_mm512_packs_epi32(Packed(a), Packed(b)),
                                           _mm512_packs_epi32(Packed(c), Packed(d)));
  return _mm512_permutexvar_epi32(Packed(kLaneNumbers % 4 * 4 + kLaneNumbers / 4), mixed);
}

LATENTOPS_INLINE Ints to_int32(Vec v) { return Ints(_mm512_cvtps_epi32(v)); }

LATENTOPS_INLINE bool any_lowest_int16(Ints a, Ints b, Ints c, Ints d) {
  const __m512i least = _mm512_min_epi16(_mm512_packs_epi32(Packed(a), Packed(b)),
                                         _mm512_packs_epi32(Packed(c), Packed(d)));
  return _mm512_cmpeq_epi16_mask(least, _mm512_set1_epi16(INT16_MIN)) != 0;
}

LATENTOPS_ISA_END
