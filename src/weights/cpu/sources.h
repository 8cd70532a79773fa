// Reads blocks out of the forms in which weights are published, and rounds floats into blocks.
//
// It uses vectors of 16 bytes, which every CPU has. A block has no more to offer to wider ones.
#pragma once

#include <array>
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

// Block number `block` of a GGUF row.
RowBlock from_gguf(WeightFormat format, const std::byte* row, int64_t block);

// 16 bytes that hold the values in order, the low nibble first.
RowBlock from_nibbles(const std::byte* values);

// To q8_0 or q4_0, with the same result as GGUF's own rounding. NaN or infinity spoils the block.
RowBlock from_floats(WeightFormat format, const float* values);

}  // namespace latentops::weights
