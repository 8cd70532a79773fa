// The AVX-512 intrinsics that the library uses, lane by lane, so that a CPU with only AVX2 can test
// the AVX-512 kernels. The option LATENTOPS_EMULATE_AVX512 includes this ahead of them.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>

namespace latentops::emulated {

template <class T, class Vector>
auto lanes(Vector vector) {
  return std::bit_cast<std::array<T, sizeof(Vector) / sizeof(T)>>(vector);
}

// The vector whose lane i is lane(i).
template <class Vector, class T, class Lane>
Vector make(Lane lane) {
  std::array<T, sizeof(Vector) / sizeof(T)> result{};
  for (size_t i = 0; i < result.size(); ++i) result[i] = static_cast<T>(lane(i));
  return std::bit_cast<Vector>(result);
}

template <class Half, class Vector>
Half half(Vector vector, int which) {
  return lanes<Half>(vector)[which];
}

template <class Vector, class Half>
Vector join(Half low, Half high) {
  return std::bit_cast<Vector>(std::array{low, high});
}

// These work within each 128 bits alone, so their AVX2 forms define them.
template <class Half, class Vector, class Operation, class... Rest>
Vector by_halves(Operation operation, Vector first, Rest... rest) {
  return join<Vector>(operation(half<Half>(first, 0), half<Half>(rest, 0)...),
                      operation(half<Half>(first, 1), half<Half>(rest, 1)...));
}

template <class T, class Vector, class Test>
uint32_t mask_where(Vector a, Vector b, Test test) {
  uint32_t mask = 0;
  for (size_t i = 0; i < sizeof a / sizeof(T); ++i)
    mask |= uint32_t{test(lanes<T>(a)[i], lanes<T>(b)[i])} << i;
  return mask;
}

inline bool has(uint64_t mask, size_t lane) { return (mask >> lane & 1) != 0; }

// The bf16 instructions take subnormal numbers as zero.
inline float flushed(float value) {
  return std::abs(value) < 0x1p-126F ? std::copysign(0.0F, value) : value;
}

inline uint16_t to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(flushed(value));
  return std::isnan(value) ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

[[gnu::noinline]] inline __m512 dpbf16(__m512 sum, __m512bh a, __m512bh b) {
  const auto at = [](__m512bh pairs, size_t i) {
    return flushed(std::bit_cast<float>(uint32_t{lanes<uint16_t>(pairs)[i]} << 16));
  };
  return make<__m512, float>([&](size_t i) {
    const float odd = flushed(std::fma(at(a, 2 * i + 1), at(b, 2 * i + 1), flushed(sum[i])));
    return flushed(std::fma(at(a, 2 * i), at(b, 2 * i), odd));
  });
}

[[gnu::noinline]] inline __m512bh cvtne2ps(__m512 high, __m512 low) {
  return make<__m512bh, uint16_t>(
      [&](size_t i) { return to_bf16(i < 16 ? low[i] : high[i - 16]); });
}

[[gnu::noinline]] inline __m512 fmadd(__m512 a, __m512 b, __m512 c) {
  return by_halves<__m256>([](auto... v) { return _mm256_fmadd_ps(v...); }, a, b, c);
}

[[gnu::noinline]] inline __m512 max_ps(__m512 a, __m512 b) {
  return by_halves<__m256>([](auto... v) { return _mm256_max_ps(v...); }, a, b);
}

[[gnu::noinline]] inline __m512 sqrt_ps(__m512 a) {
  return by_halves<__m256>([](auto v) { return _mm256_sqrt_ps(v); }, a);
}

[[gnu::noinline]] inline __m512 min_ps(__m512 a, __m512 b) {
  return by_halves<__m256>([](auto... v) { return _mm256_min_ps(v...); }, a, b);
}

[[gnu::noinline]] inline __m512i min_epi16(__m512i a, __m512i b) {
  return by_halves<__m256i>([](auto... v) { return _mm256_min_epi16(v...); }, a, b);
}

[[gnu::noinline]] inline __m512i packs_epi16(__m512i a, __m512i b) {
  return by_halves<__m256i>([](auto... v) { return _mm256_packs_epi16(v...); }, a, b);
}

[[gnu::noinline]] inline __m512i packs_epi32(__m512i a, __m512i b) {
  return by_halves<__m256i>([](auto... v) { return _mm256_packs_epi32(v...); }, a, b);
}

[[gnu::noinline]] inline __m512i maddubs_epi16(__m512i a, __m512i b) {
  return by_halves<__m256i>([](auto... v) { return _mm256_maddubs_epi16(v...); }, a, b);
}

[[gnu::noinline]] inline __m512i madd_epi16(__m512i a, __m512i b) {
  return by_halves<__m256i>([](auto... v) { return _mm256_madd_epi16(v...); }, a, b);
}

[[gnu::noinline]] inline __m512i shuffle_epi8(__m512i a, __m512i b) {
  return by_halves<__m256i>([](auto... v) { return _mm256_shuffle_epi8(v...); }, a, b);
}

[[gnu::noinline]] inline __m512 cvtph_ps(__m256i v) {
  return join<__m512>(_mm256_cvtph_ps(half<__m128i>(v, 0)), _mm256_cvtph_ps(half<__m128i>(v, 1)));
}

[[gnu::noinline]] inline __m256i cvtps_ph(__m512 v, int /*to_nearest*/) {
  return join<__m256i>(_mm256_cvtps_ph(half<__m256>(v, 0), 0),
                       _mm256_cvtps_ph(half<__m256>(v, 1), 0));
}

[[gnu::noinline]] inline __m512i cvtps_epi32(__m512 v) {
  return join<__m512i>(_mm256_cvtps_epi32(half<__m256>(v, 0)),
                       _mm256_cvtps_epi32(half<__m256>(v, 1)));
}

template <class Vector, class To, class From, class Source>
[[gnu::noinline]] Vector convert(Source v) {
  return make<Vector, To>([&](size_t i) { return lanes<From>(v)[i]; });
}

// Lanes of a, then of b, by number. Those that `mask` leaves out are zero.
template <class T>
[[gnu::noinline]] __m512i permute(uint64_t mask, __m512i a, __m512i picks, __m512i b) {
  const auto both = lanes<T>(std::array{a, b});
  return make<__m512i, T>(
      [&](size_t i) { return has(mask, i) ? both[lanes<T>(picks)[i] % both.size()] : 0; });
}

[[gnu::noinline]] inline __m512i mask_add_epi16(__m512i otherwise, uint32_t mask, __m512i a,
                                                __m512i b) {
  return make<__m512i, uint16_t>([&](size_t i) {
    return has(mask, i) ? lanes<uint16_t>(a)[i] + lanes<uint16_t>(b)[i]
                        : lanes<uint16_t>(otherwise)[i];
  });
}

[[gnu::noinline]] inline uint32_t unordered(__m512 a, __m512 b, int predicate) {
  if (predicate != _CMP_UNORD_Q) std::abort();
  return mask_where<float>(a, b, [](float x, float y) { return std::isunordered(x, y); });
}

template <class Test>
[[gnu::noinline]] uint32_t compare_shorts(__m512i a, __m512i b) {
  return mask_where<uint16_t>(a, b, Test{});
}

[[gnu::noinline]] inline __m512i load_bytes(uint64_t mask, const void* from) {
  return make<__m512i, uint8_t>(
      [&](size_t i) { return has(mask, i) ? static_cast<const uint8_t*>(from)[i] : 0; });
}

[[gnu::noinline]] inline void store_bytes(void* to, uint64_t mask, __m512i v) {
  for (size_t i = 0; i < sizeof v; ++i) {
    if (has(mask, i)) static_cast<uint8_t*>(to)[i] = lanes<uint8_t>(v)[i];
  }
}

inline void stream(void* to, __m512i v) {
  if (reinterpret_cast<uintptr_t>(to) % sizeof v != 0) std::abort();
  std::memcpy(to, &v, sizeof v);
}

}  // namespace latentops::emulated

// NOLINTBEGIN(bugprone-reserved-identifier)
#define _mm512_broadcast_i32x4(v) \
  emulated::join<__m512i>(_mm256_set_m128i(v, v), _mm256_set_m128i(v, v))
#define _mm512_castps512_ps256(v) emulated::half<__m256>(v, 0)
#define _mm512_castsi256_si512(v) emulated::join<__m512i>(v, __m256i{})
#define _mm512_castsi512_si256(v) emulated::half<__m256i>(v, 0)
#define _mm512_cmp_ps_mask emulated::unordered
#define _mm512_cmpeq_epi16_mask emulated::compare_shorts<std::equal_to<>>
#define _mm512_cmpgt_epu16_mask emulated::compare_shorts<std::greater<>>
#define _mm512_cvtepi32_ps emulated::convert<__m512, float, int32_t>
#define _mm512_cvtepi8_epi16 emulated::convert<__m512i, int16_t, int8_t>
#define _mm512_cvtepi8_epi32 emulated::convert<__m512i, int32_t, int8_t>
#define _mm512_cvtne2ps_pbh emulated::cvtne2ps
#define _mm512_cvtph_ps emulated::cvtph_ps
#define _mm512_cvtps_epi32 emulated::cvtps_epi32
#define _mm512_cvtps_ph emulated::cvtps_ph
#define _mm512_dpbf16_ps emulated::dpbf16
#define _mm512_extractf32x8_ps emulated::half<__m256>
#define _mm512_extracti64x4_epi64 emulated::half<__m256i>
#define _mm512_fmadd_ps emulated::fmadd
#define _mm512_inserti64x4(v, high, one) emulated::join<__m512i>(_mm512_castsi512_si256(v), high)
#define _mm512_madd_epi16 emulated::madd_epi16
#define _mm512_maddubs_epi16 emulated::maddubs_epi16
#define _mm512_mask_add_epi16 emulated::mask_add_epi16
#define _mm512_mask_storeu_epi8 emulated::store_bytes
#define _mm512_maskz_loadu_epi8 emulated::load_bytes
#define _mm512_maskz_permutexvar_epi16(mask, picks, v) \
  emulated::permute<uint16_t>(mask, v, picks, v)
#define _mm512_min_epi16 emulated::min_epi16
#define _mm512_max_ps emulated::max_ps
#define _mm512_min_ps emulated::min_ps
#define _mm512_packs_epi16 emulated::packs_epi16
#define _mm512_packs_epi32 emulated::packs_epi32
#define _mm512_permutex2var_epi16(a, picks, b) emulated::permute<uint16_t>(~0U, a, picks, b)
#define _mm512_permutexvar_epi32(picks, v) emulated::permute<uint32_t>(~0U, v, picks, v)
#define _mm512_set1_epi16(value) __m512i(__v32hi{} + static_cast<short>(value))
#define _mm512_shuffle_epi8 emulated::shuffle_epi8
#define _mm512_sqrt_ps emulated::sqrt_ps
#define _mm512_stream_si512 emulated::stream
// NOLINTEND(bugprone-reserved-identifier)
