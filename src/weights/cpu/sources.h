// Reads blocks out of the forms in which weights are published.
//
// It uses vectors of 16 bytes, which every CPU has. A block has no more to offer to wider ones. All
// of it is inlined into a loop for one format, where a block stays in registers.
#pragma once

#include <array>
#include <bit>
#include <cstring>

#include "weights/formats.h"

namespace latentops::weights {

using Sixteen [[gnu::vector_size(16)]] = uint8_t;

// 32 values of one row.
struct RowBlock {
  std::array<Sixteen, 2> codes{};     // unsigned, as formats.h defines them
  std::array<std::byte, 4> scales{};  // the row's entries in the block's arrays, one after another
  std::array<std::byte, 4> header{};  // the same for the header's
};

template <class T>
T read_as(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

[[gnu::always_inline]] inline Sixteen sixteen_at(const std::byte* from) {
  return read_as<Sixteen>(from);
}

// Byte j holds value j in its low nibble, and j + 16 in its high one.
[[gnu::always_inline]] inline std::array<Sixteen, 2> split_nibbles(const std::byte* from) {
  return {sixteen_at(from) & 15, sixteen_at(from) >> 4};
}

// Byte j is 16 if bit j is set.
[[gnu::always_inline]] inline Sixteen fifth_bits(uint16_t bits) {
  using Halves [[gnu::vector_size(16)]] = uint64_t;
  const auto copies = Sixteen(Halves{static_cast<uint8_t>(bits), static_cast<uint8_t>(bits >> 8)} *
                              0x0101010101010101);
  return Sixteen((copies & Sixteen(Halves{} + 0x8040201008040201)) != 0) & 16;
}

// q4_k is fp16 d and dmin, 12 bytes of 6-bit scales and minima, and 128 of nibbles. Each 32 of
// those hold one block low and the next high. q5_k has 32 bytes before the nibbles, with a bit for
// each block.
[[gnu::always_inline]] inline RowBlock from_k_with_minima(const std::byte* from, int64_t block,
                                                          bool has_five_bits) {
  RowBlock result;
  std::memcpy(result.header.data(), from, 4);
  for (int64_t kind = 0; kind < 2; ++kind) {  // the scale, then the minimum
    // The first four have a byte each. Its top two bits complete a nibble of the last four's.
    const std::byte own = from[4 + 4 * kind + block % 4];
    const std::byte nibble = from[12 + block % 4] >> 4 * kind & std::byte{15};
    result.scales[kind] = block < 4 ? own & std::byte{63} : nibble | own >> 6 << 4;
  }
  const auto own_bit = static_cast<uint8_t>(1 << block);
  const std::byte* const nibbles = from + (has_five_bits ? 48 : 16) + block / 2 * 32;
  for (int64_t half = 0; half < 2; ++half) {
    result.codes[half] = split_nibbles(nibbles + 16 * half)[block % 2];
    if (has_five_bits)
      result.codes[half] |= Sixteen((sixteen_at(from + 16 + 16 * half) & own_bit) != 0) & 16;
  }
  return result;
}

// 128 bytes of low nibbles, 64 of top pairs of bits, 16 int8 scales and fp16 d. Each four blocks
// have 64 bytes of nibbles, low for the first two, and 32 bytes with a pair of bits for each block.
[[gnu::always_inline]] inline RowBlock from_q6_k(const std::byte* from, int64_t block) {
  using Pairs [[gnu::vector_size(16)]] = uint16_t;
  RowBlock result;
  std::memcpy(result.header.data(), from + 208, 2);
  std::memcpy(result.scales.data(), from + 192 + 2 * block, 2);
  for (int64_t half = 0; half < 2; ++half) {
    const auto low = split_nibbles(from + block / 4 * 64 + block % 2 * 32 + 16 * half);
    const auto tops = Pairs(sixteen_at(from + 128 + block / 4 * 32 + 16 * half));
    result.codes[half] =
        low[block % 4 / 2] | Sixteen((tops >> static_cast<int>(block % 4 * 2) & 0x0303) << 4);
  }
  return result;
}

}  // namespace latentops::weights
