// What the library's own vector kernels are written in: the vectors that plug-ins have too, and
// with them the 8-bit types, shuffles and prefetches.
#pragma once

#include <type_traits>
#include <utility>

#include "cpu/isa.h"
#include "cpu/prefetch.h"
#include "latentops/simd/vectors.h"

LATENTOPS_ISA_BEGIN

template <Reuse kReuse, int... kLine>
LATENTOPS_INLINE void prefetch_lines(uintptr_t first,
                                     std::integer_sequence<int, kLine...> /*all*/) {
  if (!prefetches_to_l1) return prefetch_to_l2(first + kLine * kLineBytes...);
  // Or GCC computes every address ahead of the branch, each with an instruction of its own.
  asm("" : "+r"(first));
  prefetch_to_l1<kReuse>(first + kLine * kLineBytes...);
}

// Asks for the kCount values that start `offset` bytes after `from`. They need not exist.
template <int64_t kCount, Reuse kReuse = Reuse::soon, class T>
LATENTOPS_INLINE void prefetch(const T* from, int64_t offset) {
  constexpr int kLines = (kCount * sizeof(T) + kLineBytes - 1) / kLineBytes;
  prefetch_lines<kReuse>(reinterpret_cast<uintptr_t>(from) + offset,
                         std::make_integer_sequence<int, kLines>{});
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

// Rounds four vectors into one of an 8-bit type.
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
