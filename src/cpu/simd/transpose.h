// Transposes of words.
#pragma once

#include "cpu/simd/simd.h"

LATENTOPS_ISA_BEGIN

// A transpose swaps a value's row number with its lane number. This swaps bit kBit of the two, and
// then each lower bit.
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

LATENTOPS_INLINE void transpose(Vec (&square)[kLanes]) { swap_bits<kLanes / 2>(square, kEachLane); }

// Pitches are in words. Both sizes are rounded up to whole vectors.
inline void transpose_words(const float* from, int64_t from_pitch, int64_t rows, int64_t columns,
                            float* to, int64_t to_pitch) {
  for (int64_t row = 0; row < rows; row += kLanes) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      Vec square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) square[i] = load(from + (row + i) * from_pitch + column);
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) store(to + (column + i) * to_pitch + row, square[i]);
    }
  }
}

LATENTOPS_ISA_END
