// The formats of packed weights, one line for each, and the layout that they share.
//
// A matrix is cut into panels of 16 rows, and a panel into blocks of 32 columns. Inside a block the
// rows take turns, so a vector has a lane for each row: a product broadcasts x, and never sums
// across lanes. Both sizes are padded with zeros. A block is its values, then its scales:
//
//   fp32, fp16   [32 columns][16 rows]
//   bf16         [16 pairs of columns][16 rows][2]
//   fp8          [8 words of columns][16 rows][4], with a word's columns in the order 0, 2, 1, 3
//   8-bit codes  [8 words of columns][16 rows][4]; a word is what one lane of a byte dot takes
//   4-bit codes  4 such lines of 64 bytes. Line i has word i in its low nibbles, and i + 4 above.
//   5-bit codes  as 4-bit, and a line whose bit w is the top bit of word w
//   6-bit codes  as 4-bit, and two lines, where bits 2w and 2w + 1 of line i top word 4i + w
//
// Some formats also have a header before each few blocks. Users store these bytes, so they must not
// change.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "latentops/numbers.h"
#include "latentops/weight_ops.h"

namespace latentops::weights {

inline constexpr int kPanelRows = 16;
inline constexpr int kBlockColumns = 32;
inline constexpr int kBlockWords = 8;
inline constexpr int64_t kWordLineBytes = 64;  // one word of each row

// Each array has an entry for each row of the panel.
enum class Scales : uint8_t {
  none,
  fp16,  // One array in each block.
  bf16,
  fp32,
  e8m0,  // The same, of bytes e that mean 2^(e - 128).
  // A header for 8 blocks has fp16 arrays d and dmin, and a block has uint8 arrays s and m.
  // The scale is d * s, and dmin * m is taken from every value.
  with_minima,
  // A header for 8 blocks has an fp16 array d, and a block has an int8 array s for each 16 columns.
  per_16_columns,
  fp8_header,  // An Fp8Header for 4 blocks.
};

struct Fp8Header {
  float scale;
  // A bit for each block that has a zero, a subnormal number or NaN. In a checkpoint few do, and
  // the others are decoded by shifts alone.
  uint32_t special_blocks;
  std::array<uint32_t, 6> zeros;
};

// All that an integer kernel is compiled for. Codes are unsigned, as x86's byte dots need.
struct Coding {
  int bits = 0;
  int offset = 0;        // A value is (code - offset) * scale.
  bool is_e2m1 = false;  // A nibble is first looked up in kE2m1Codes.
  bool has_minima = false;
  int parts = 1;  // of a block, each with its own scale

  constexpr bool operator==(const Coding&) const = default;
  constexpr bool has_header() const { return has_minima || parts == 2; }  // for each 8 blocks
  constexpr int64_t most_block_bytes() const { return (bits + 1) * kWordLineBytes; }
  constexpr int largest_code() const { return is_e2m1 ? 2 * offset : (1 << bits) - 1; }
};

// Twice each e2m1 number, plus 12.
inline constexpr std::array<uint8_t, 16> kE2m1Codes = {12, 13, 14, 15, 16, 18, 20, 24,
                                                       12, 11, 10, 9,  8,  6,  4,  0};

// What pack_weight, pack_blocks and pack_scaled take.
inline constexpr unsigned kFromFloats = 1;
inline constexpr unsigned kFromBlocks = 2;
inline constexpr unsigned kFromScaled = 4;

struct Format {
  std::string_view name;
  unsigned sources;
  DType floats;  // the type of its values; none if they are integer codes
  Scales scales = Scales::none;
  int code_bits = 0;
  int code_offset = 0;
  int gguf_bytes = 0;  // of GGUF's block of column_step() values; 0 if GGUF has no such format
  bool is_plain = false;
  bool is_column_major = false;  // Only a plain weight can be: its first axis is the dense one.

  constexpr bool has_codes() const { return floats == DType::none; }
  constexpr Coding coding() const {
    return {code_bits, code_offset, scales == Scales::e8m0, scales == Scales::with_minima,
            scales == Scales::per_16_columns ? 2 : 1};
  }

  constexpr bool is_made_from_floats() const { return (sources & kFromFloats) != 0; }
  constexpr bool is_made_from_blocks() const { return (sources & kFromBlocks) != 0; }
  constexpr bool is_made_from_scaled() const { return (sources & kFromScaled) != 0; }

  // A header serves 2^header_shift() blocks.
  constexpr int header_shift() const { return scales == Scales::fp8_header ? 2 : 3; }
  constexpr int64_t header_bytes() const {
    if (scales == Scales::with_minima) return 64;
    return scales == Scales::per_16_columns || scales == Scales::fp8_header ? 32 : 0;
  }
  constexpr int64_t value_bytes() const {
    return kWordLineBytes * (has_codes() ? code_bits : 8 * size_of(floats));
  }
  constexpr int64_t block_bytes() const {
    if (!has_codes()) return value_bytes();
    return value_bytes() + (scales == Scales::fp32 ? 64 : scales == Scales::e8m0 ? 16 : 32);
  }
  // The columns are a multiple of this.
  constexpr int64_t column_step() const {
    return !has_codes() ? 1 : header_bytes() > 0 ? kBlockColumns << header_shift() : kBlockColumns;
  }
};

// In the order of WeightFormat.
inline constexpr std::array<Format, 14> kFormats = {{
    {"fp32", kFromFloats, DType::fp32},
    {"fp16", kFromFloats, DType::fp16},
    {"bf16", kFromFloats, DType::bf16},
    {"q8_0", kFromFloats | kFromBlocks, DType::none, Scales::fp16, 8, 128, 34},
    {"q4_0", kFromFloats | kFromBlocks, DType::none, Scales::fp16, 4, 8, 18},
    {"q5_0", kFromBlocks, DType::none, Scales::fp16, 5, 16, 22},
    {"q4_k", kFromBlocks, DType::none, Scales::with_minima, 4, 0, 144},
    {"q5_k", kFromBlocks, DType::none, Scales::with_minima, 5, 0, 176},
    {"q6_k", kFromBlocks, DType::none, Scales::per_16_columns, 6, 32, 210},
    {"mxfp4", kFromBlocks | kFromScaled, DType::none, Scales::e8m0, 4, 12, 17},
    {"int4_g32", kFromScaled, DType::none, Scales::bf16, 4, 8},
    {"int4_g32_fp16", kFromScaled, DType::none, Scales::fp16, 4, 8},
    {"int4_g32_fp32", kFromScaled, DType::none, Scales::fp32, 4, 8},
    {"fp8_block", kFromScaled, DType::fp8_e4m3fn, Scales::fp8_header},
}};

constexpr const Format& format_of(WeightFormat format) {
  return kFormats.at(static_cast<size_t>(format));
}

// WeightFormat::plain, for each type and order that its tensor may have.
inline constexpr std::array<Format, 6> kPlainFormats = {{
    {.name = "plain", .sources = 0, .floats = DType::fp32, .is_plain = true},
    {.name = "plain", .sources = 0, .floats = DType::fp16, .is_plain = true},
    {.name = "plain", .sources = 0, .floats = DType::bf16, .is_plain = true},
    {.name = "plain",
     .sources = 0,
     .floats = DType::fp32,
     .is_plain = true,
     .is_column_major = true},
    {.name = "plain",
     .sources = 0,
     .floats = DType::fp16,
     .is_plain = true,
     .is_column_major = true},
    {.name = "plain",
     .sources = 0,
     .floats = DType::bf16,
     .is_plain = true,
     .is_column_major = true},
}};

// A plain weight's panel is 16 of its rows, as they lie. Nothing is padded.
struct PlainRows {
  // Past the tensor's end it gives the last row again. No result of such a row is kept.
  const std::byte* row(const std::byte* panel, int64_t number) const {
    return number * pitch < last - panel ? panel + number * pitch : last;
  }

  int64_t pitch = 0;  // in bytes, as is the next
  int64_t column_pitch = 0;
  int64_t columns = 0;
  const std::byte* last = nullptr;
};

// Where the parts of a panel lie, in bytes from its start.
class PanelLayout {
 public:
  constexpr PanelLayout(const Format& format, int64_t columns)
      : blocks_(ceil_div(columns, kBlockColumns)),
        block_bytes_(format.block_bytes()),
        header_bytes_(format.header_bytes()),
        shift_(format.header_shift()) {}

  constexpr int64_t blocks() const { return blocks_; }
  constexpr int64_t bytes() const { return blocks_ == 0 ? 0 : block(blocks_ - 1) + block_bytes_; }
  // With its share of a header.
  constexpr int64_t mean_block_bytes() const { return block_bytes_ + (header_bytes_ >> shift_); }
  constexpr int64_t block(int64_t number) const {
    return number * block_bytes_ + ((number >> shift_) + 1) * header_bytes_;
  }
  // The one that serves this block.
  constexpr int64_t header(int64_t number) const {
    return block(number >> shift_ << shift_) - header_bytes_;
  }

  PlainRows plain;  // for a plain weight, in place of the blocks' addresses

 private:
  int64_t blocks_;
  int64_t block_bytes_;
  int64_t header_bytes_;
  int shift_;
};

}  // namespace latentops::weights
