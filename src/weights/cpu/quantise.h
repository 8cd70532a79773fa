// Rounds floats into a block of codes.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#include "weights/cpu/sources.h"

namespace latentops::weights {

// As integers these order the magnitudes, with NaN the largest.
inline int32_t magnitude_bits(float value) { return std::bit_cast<int32_t>(value) & 0x7fffffff; }

// Block number `block` of a GGUF row.
[[gnu::always_inline]] inline RowBlock from_gguf(WeightFormat format, const std::byte* row,
                                                 int64_t block) {
  const int64_t bytes = format_of(format).gguf_bytes;
  if (format == WeightFormat::q6_k) return from_q6_k(row + block / 8 * bytes, block % 8);
  if (format == WeightFormat::q4_k || format == WeightFormat::q5_k)
    return from_k_with_minima(row + block / 8 * bytes, block % 8, format == WeightFormat::q5_k);
  // The others start with their scale, and end with their codes.
  const std::byte* const from = row + block * bytes;
  RowBlock result{split_nibbles(from + bytes - 16), {from[0], from[1]}};
  for (int64_t half = 0; half < 2; ++half) {
    if (format == WeightFormat::q8_0) result.codes[half] = sixteen_at(from + 2 + 16 * half) ^ 128;
    if (format == WeightFormat::q5_0)
      result.codes[half] |= fifth_bits(read_as<uint16_t>(from + 2 + 2 * half));
  }
  return result;
}

// 16 bytes that hold the values in order, the low nibble first.
[[gnu::always_inline]] inline RowBlock from_nibbles(const std::byte* values) {
  std::array<uint16_t, 16> pairs;
  for (size_t i = 0; i < pairs.size(); ++i) {
    const auto both = static_cast<uint16_t>(values[i]);
    pairs[i] = (both | both << 4) & 0x0f0f;
  }
  return {std::bit_cast<std::array<Sixteen, 2>>(pairs)};
}

// It is searched for only if both signs occur, since the search would be a mispredicted branch.
inline float first_with_magnitude(const float* values, int32_t magnitude) {
  int32_t any_bits = 0;
  int32_t all_bits = -1;
  for (int i = 0; i < kBlockColumns; ++i) {
    const int32_t is_one = -static_cast<int32_t>(magnitude_bits(values[i]) == magnitude);
    any_bits |= std::bit_cast<int32_t>(values[i]) & is_one;
    all_bits &= std::bit_cast<int32_t>(values[i]) | ~is_one;
  }
  if (any_bits == all_bits) return std::bit_cast<float>(any_bits);
  return *std::ranges::find(values, values + kBlockColumns, magnitude, magnitude_bits);
}

// To q8_0 or q4_0, with the same result as GGUF's own rounding. NaN or infinity spoils the block.
// Compilers vectorise these loops.
[[gnu::always_inline]] inline RowBlock from_floats(WeightFormat format, const float* values) {
  int32_t largest = 0;
  for (int i = 0; i < kBlockColumns; ++i) largest = std::max(largest, magnitude_bits(values[i]));
  float scale = std::bit_cast<float>(largest) / 127;
  if (format == WeightFormat::q4_0) {  // The first value of that magnitude gets code 0.
    scale = first_with_magnitude(values, largest) / -8;
  }
  std::array<uint8_t, kBlockColumns> codes{};
  const float inverse = scale == 0 ? 0 : 1 / scale;
  if (!std::isfinite(scale) || !std::isfinite(inverse)) {
    // The codes make no difference: in fp16 this scale is NaN, infinite or 0.
  } else if (format == WeightFormat::q4_0) {
    for (int i = 0; i < kBlockColumns; ++i)
      codes[i] = std::min(static_cast<int>(values[i] * inverse + 8.5F), 15);
  } else {
    for (int i = 0; i < kBlockColumns; ++i) {
      const float scaled = values[i] * inverse;  // Halves round away from zero.
      codes[i] = static_cast<int>(scaled + std::copysign(0x1.fffffep-2F, scaled)) + 128;
    }
  }
  RowBlock result{std::bit_cast<std::array<Sixteen, 2>>(codes)};
  const auto stored = from_float<Fp16>(scale);
  std::memcpy(result.scales.data(), &stored, sizeof stored);
  return result;
}

}  // namespace latentops::weights
