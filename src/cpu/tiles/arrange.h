// The two rearrangements that put operands in the order of the micro-kernels.
#pragma once

#include "cpu/simd/simd.h"
#include "cpu/tiles.h"

LATENTOPS_ISA_BEGIN

// Swaps bit kBit of the row's number with that of the lane's, and then each lower bit.
template <int kBit, int... kLane>
LATENTOPS_INLINE void swap_bits(Vec (&rows)[kLanes], std::integer_sequence<int, kLane...> lanes) {
#pragma GCC unroll 16
  for (int r = 0; r < kLanes; ++r) {
    if ((r & kBit) != 0) continue;
    const Vec a = rows[r];
    const Vec b = rows[r + kBit];
    rows[r] = shuffle<((kLane & kBit) == 0 ? kLane : kLanes + kLane - kBit)...>(a, b);
    rows[r + kBit] = shuffle<((kLane & kBit) == 0 ? kLane + kBit : kLanes + kLane)...>(a, b);
  }
  if constexpr (kBit > 1) swap_bits<kBit / 2>(rows, lanes);
}

inline void transpose(const float* from, int64_t from_pitch, int64_t rows, int64_t columns,
                      float* to, int64_t to_pitch) {
  for (int64_t row = 0; row < rows; row += kLanes) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      Vec square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) square[i] = load(from + (row + i) * from_pitch + column);
      swap_bits<kLanes / 2>(square, kEachLane);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) store(to + (column + i) * to_pitch + row, square[i]);
    }
  }
}

template <int... kHalf>
LATENTOPS_INLINE void zip(Packed a, Packed b, std::byte* to,
                          std::integer_sequence<int, kHalf...> /*halves*/) {
  constexpr int kHalves = sizeof...(kHalf);
  store(to, shuffle<(kHalf / 2 + kHalf % 2 * kHalves)...>(Shorts(a), Shorts(b)));
  store(to + kVectorBytes,
        shuffle<((kHalves + kHalf) / 2 + kHalf % 2 * kHalves)...>(Shorts(a), Shorts(b)));
}

inline void interleave(const std::byte* const* rows, int pairs, int64_t first, int64_t end,
                       std::byte* to, int64_t stride) {
  constexpr auto kEachHalf = std::make_integer_sequence<int, 2 * kLanes>{};
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const auto* even = reinterpret_cast<const Bf16*>(rows[2 * pair]);
    const auto* odd = reinterpret_cast<const Bf16*>(rows[2 * pair + 1]);
    std::byte* next = to + pair * stride;
    int64_t at = first;
    for (; at + 2 * kLanes <= end; at += 2 * kLanes, next += 2 * kVectorBytes)
      zip(load_bits(even, at, Whole{}), load_bits(odd, at, Whole{}), next, kEachHalf);
    if (at < end) zip(load_bits(even, at, end), load_bits(odd, at, end), next, kEachHalf);
  }
}

LATENTOPS_ISA_END
