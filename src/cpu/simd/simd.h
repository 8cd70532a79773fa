// What vector kernels are written in: fp32 vectors, loaded from and packed into any storage type.
// Each instruction set's file gives fma, the limits, fold, the widening loads, and the narrowing
// steps.
#pragma once

#include <type_traits>
#include <utility>

#include "cpu/simd/memory.h"
#include "cpu/simd/rounding.h"
#include "cpu/simd/target.h"

#if LATENTOPS_VECTOR_BYTES == 64
#include "cpu/simd/avx512.h"
#elif LATENTOPS_VECTOR_BYTES == 32
#include "cpu/simd/avx2.h"
#elif defined(LATENTOPS_ISA_NEON) || defined(LATENTOPS_ISA_NEON_BF16)
#include "cpu/simd/neon.h"
#else
#include "cpu/simd/portable.h"
#endif

LATENTOPS_ISA_BEGIN

LATENTOPS_INLINE Vec load(const float* from) { return load_as<Vec>(from); }

// A vector of stored values, as they are.
template <class T>
LATENTOPS_INLINE Packed load_bits(const T* row, int64_t at, Whole /*end*/) {
  return load_as<Packed>(row + at);
}

template <class T>
LATENTOPS_INLINE Packed load_bits(const T* row, int64_t at, int64_t end) {
  return load_first(row + at, (end - at) * int64_t{sizeof(T)});
}

template <class T>
LATENTOPS_INLINE Vec load(const T* row, int64_t at, Whole /*end*/) {
  return load(row + at);
}

template <class T>
LATENTOPS_INLINE Vec load(const T* row, int64_t at, int64_t end) {
  Packed padded;
  const void* from = first_or_padded(bytes_after(row, at * int64_t{sizeof(T)}),
                                     (end - at) * int64_t{sizeof(T)}, kLanes * sizeof(T), padded);
  return load(static_cast<const T*>(from));
}

template <class T, class End>
LATENTOPS_INLINE Two load_two(const T* row, int64_t at, End end) {
  return {load(row, at, end), load(row, at + kLanes, end)};
}

LATENTOPS_INLINE Two from_fp16(Shorts codes) {
  return load_two(reinterpret_cast<const Fp16*>(&codes), 0, Whole{});
}

// e5m2 is the high half of an fp16.
LATENTOPS_INLINE Two load_two(const Fp8E5M2* row, int64_t at, Whole /*end*/) {
  return from_fp16(sign_extend(reinterpret_cast<const int8_t*>(row + at)) << 8);
}

// An e4m3 code, placed in an fp16, has 1/256 of its value. The exponent's spare top bit starts as a
// copy of the sign. Only NaN's code carries into it when 1 is added, and so ends with it set.
LATENTOPS_INLINE Two load_256ths(const Fp8E4M3* row, int64_t at) {
  const Shorts placed = sign_extend(reinterpret_cast<const int8_t*>(row + at)) << 7;
  return from_fp16(placed ^ ((placed + 0x80) & 0x4000));
}

LATENTOPS_INLINE Two load_two(const Fp8E4M3* row, int64_t at, Whole /*end*/) {
  const Two small = load_256ths(row, at);
  return {small.a * 256, small.b * 256};
}

// NaN in `a` is dropped.
LATENTOPS_INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }

LATENTOPS_INLINE void store(float* row, int64_t at, Whole /*end*/, Vec value) {
  store(row + at, value);
}

LATENTOPS_INLINE void store(float* row, int64_t at, int64_t end, Vec value) {
  if (at >= end) return;
  const int64_t count = end - at < kLanes ? end - at : kLanes;
  store_first(row + at, Packed(value), count * int64_t{sizeof(float)});
}

// The lane numbers 0, 1, ... as a parameter pack, for shuffles of any vector length.
inline constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>{};

template <int kFirst, int... kLane>
LATENTOPS_INLINE Vec every_other(Vec a, Vec b, std::integer_sequence<int, kLane...> /*lanes*/) {
  return shuffle<(kFirst + 2 * kLane)...>(a, b);
}

// Two vectors' worth of values: those at even places, and those at odd ones.
template <class T, class End>
LATENTOPS_INLINE Two load_pairs(const T* row, int64_t at, End end) {
  if constexpr (std::is_same_v<T, Bf16> && std::is_same_v<End, Whole>) {
    const auto pairs = load_as<Words>(row + at);
    return {Vec(pairs << 16), Vec(pairs & 0xffff0000)};
  } else {
    const Two values = load_two(row, at, end);
    return {every_other<0>(values.a, values.b, kEachLane),
            every_other<1>(values.a, values.b, kEachLane)};
  }
}

// Lane i is the sum of the lanes of vector i. Each sum has the same order of additions.
LATENTOPS_INLINE Four sums(Vec a, Vec b, Vec c, Vec d) {
  const Four ab = shuffle<0, 4, 1, 5>(fold(a), fold(b)) + shuffle<2, 6, 3, 7>(fold(a), fold(b));
  const Four cd = shuffle<0, 4, 1, 5>(fold(c), fold(d)) + shuffle<2, 6, 3, 7>(fold(c), fold(d));
  return shuffle<0, 1, 4, 5>(ab, cd) + shuffle<2, 3, 6, 7>(ab, cd);
}

// Compilers make one instruction of this.
LATENTOPS_INLINE Four square_root(Four v) {
  return Four{__builtin_sqrtf(v[0]), __builtin_sqrtf(v[1]), __builtin_sqrtf(v[2]),
              __builtin_sqrtf(v[3])};
}

LATENTOPS_INLINE bool any(FourInts mask) {
  using Halves = int64_t __attribute__((vector_size(16)));
  return (Halves(mask)[0] | Halves(mask)[1]) != 0;
}

// Each pair of lanes (a, b) becomes (-b, a).
template <int... kLane>
LATENTOPS_INLINE Vec quarter_turn(Vec v, std::integer_sequence<int, kLane...> /*lanes*/) {
  return Vec(Words(shuffle<(kLane ^ 1)...>(v, v)) ^ Words{(kLane % 2 == 0 ? 1U << 31 : 0)...});
}
LATENTOPS_INLINE Vec quarter_turn(Vec v) { return quarter_turn(v, kEachLane); }

#if LATENTOPS_VECTOR_BYTES > 16
LATENTOPS_INLINE Ints tamed(Vec v) { return to_int32(v == v ? at_most(v, splat(127)) : Vec{}); }

// x86 converts NaN and all that is out of range to INT_MIN. That is rare, so look for it
// afterwards.
LATENTOPS_INLINE Packed to_int8(Vec a, Vec b, Vec c, Vec d) {
  if (any_lowest_int16(to_int32(a), to_int32(b), to_int32(c), to_int32(d))) [[unlikely]] {
    return saturate_to_bytes(tamed(a), tamed(b), tamed(c), tamed(d));
  }
  return saturate_to_bytes(to_int32(a), to_int32(b), to_int32(c), to_int32(d));
}
#endif

// Round two vectors into one of a 16-bit type, or four into one of an 8-bit type.
template <class T>
LATENTOPS_INLINE Packed pack(Two v) {
  return std::is_same_v<T, Fp16> ? to_fp16(v.a, v.b) : to_bf16(v.a, v.b);
}

template <class T>
LATENTOPS_INLINE Packed pack(Two low, Two high) {
  if constexpr (std::is_same_v<T, int8_t>) {
    return to_int8(low.a, low.b, high.a, high.b);
  } else {
    const Packed signs = saturate_to_bytes(Ints(low.a), Ints(low.b), Ints(high.a), Ints(high.b));
    return (signs & Packed(Words{} + 0x80808080)) |
           saturate_to_bytes(round_magnitude<T>(low.a), round_magnitude<T>(low.b),
                             round_magnitude<T>(high.a), round_magnitude<T>(high.b));
  }
}

LATENTOPS_ISA_END
