// The primitives in AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#include "latentops/simd/rounding.h"
#include "latentops/simd/target.h"

LATENTOPS_ISA_BEGIN

LATENTOPS_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
LATENTOPS_INLINE Vec at_most(Vec value, Vec limit) { return _mm256_min_ps(limit, value); }
LATENTOPS_INLINE Vec at_least(Vec value, Vec limit) { return _mm256_max_ps(limit, value); }
LATENTOPS_INLINE Vec square_root(Vec v) { return _mm256_sqrt_ps(v); }

LATENTOPS_INLINE bool any_nan(Vec a, Vec b) {
  return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_UNORD_Q)) != 0;
}

LATENTOPS_INLINE Four fold(Vec v) {
  return _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
}

LATENTOPS_INLINE Vec load(const Fp16* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

// Compilers would use vpermps, which is slow on AMD's cores.
LATENTOPS_INLINE Two load_pairs(const float* row, int64_t at, Whole /*end*/) {
  const __m256 low = _mm256_loadu2_m128(row + at + 8, row + at);
  const __m256 high = _mm256_loadu2_m128(row + at + 12, row + at + 4);
  return {_mm256_shuffle_ps(low, high, 0x88), _mm256_shuffle_ps(low, high, 0xdd)};
}

// The broadcast is part of the load, so this takes one shuffle and no shift.
LATENTOPS_INLINE Vec load(const Bf16* from) {
  const __m128i eight = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  const Words to_high_halves = Words{0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x01008080;
  return Vec(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(eight), Packed(to_high_halves)));
}

LATENTOPS_INLINE Shorts sign_extend(const int8_t* from) {
  return Shorts(_mm256_cvtepi8_epi16(load_as<__m128i>(from)));
}

LATENTOPS_INLINE Vec load(const int8_t* from) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(__m128i{load_as<long long>(from), 0}));
}

LATENTOPS_INLINE Packed to_fp16(Vec a, Vec b) {
  return _mm256_setr_m128i(_mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT),
                           _mm256_cvtps_ph(b, _MM_FROUND_TO_NEAREST_INT));
}

// The pack instructions work within 128-bit halves, so a permutation follows each.
LATENTOPS_INLINE Packed low_shorts(Words a, Words b) {
  return _mm256_permute4x64_epi64(_mm256_packus_epi32(Packed(a), Packed(b)), 0xd8);
}

LATENTOPS_INLINE Packed to_bf16(Vec a, Vec b) {
  if (any_nan(a, b)) [[unlikely]] {
    return low_shorts(round_to_bf16(a), round_to_bf16(b));
  }
  return low_shorts(round_number_to_bf16(a), round_number_to_bf16(b));
}

// Rounds 16 values at once: up if the low half is over one half, or just that and the high half is
// odd.
LATENTOPS_INLINE Packed to_bf16_pairs(Vec even, Vec odd) {
  const auto high = Shorts(_mm256_blend_epi16(Packed(Words(even) >> 16), Packed(odd), 0xaa));
  const Packed low = _mm256_blend_epi16(Packed(even), Packed(Words(odd) << 16), 0xaa);
  return Packed(high + (Shorts(_mm256_subs_epu16(low, Packed(~high & 1))) >> 15));
}

LATENTOPS_INLINE Packed saturate_to_bytes(Ints a, Ints b, Ints c, Ints d) {
  const __m256i mixed = _mm256_packs_epi16(_mm256_packs_epi32(Packed(a), Packed(b)),
                                           _mm256_packs_epi32(Packed(c), Packed(d)));
  return _mm256_permutevar8x32_epi32(mixed, Packed(Ints{0, 4, 1, 5, 2, 6, 3, 7}));
}

LATENTOPS_INLINE Ints to_int32(Vec v) { return Ints(_mm256_cvtps_epi32(v)); }

LATENTOPS_INLINE bool any_lowest_int16(Ints a, Ints b, Ints c, Ints d) {
  const __m256i least = _mm256_min_epi16(_mm256_packs_epi32(Packed(a), Packed(b)),
                                         _mm256_packs_epi32(Packed(c), Packed(d)));
  return _mm256_movemask_epi8(_mm256_cmpeq_epi16(least, _mm256_set1_epi16(INT16_MIN))) != 0;
}

LATENTOPS_ISA_END
