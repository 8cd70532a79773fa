#include "weights/cpu/pack.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "core/interrupt.h"
#include "cpu/parallel.h"
#include "rows/cpu/float_rows.h"
#include "weights/cpu/kernels.h"
#include "weights/cpu/sources.h"

namespace latentops::weights {
namespace {

// A panel is packed a few blocks at a time, so that both their rows and the result stay in L1.
constexpr int64_t kPackedBlocks = 8;
constexpr int64_t kPackedColumns = kPackedBlocks * kBlockColumns;

std::byte* address_in(const Tensor& tensor, int64_t expert, int64_t row, int64_t column = 0) {
  return static_cast<std::byte*>(tensor.data) + expert * byte_stride(tensor, -3) +
         row * byte_stride(tensor, -2) + column * byte_stride(tensor, -1);
}

// Spreads `count` units of kBytes over the lines that 16 rows share.
template <int64_t kBytes>
void interleave_units(const void* from, int64_t count, int64_t row, std::byte* to) {
  for (int64_t i = 0; i < count; ++i)
    std::memcpy(to + (i * kPanelRows + row) * kBytes, static_cast<const std::byte*>(from) + i * kBytes, kBytes);
}

// The bits above each nibble, as one word for each of their lines.
template <int kBits>
std::array<uint32_t, kBits> top_bits(const RowBlock& block) {
  const auto words = std::bit_cast<std::array<uint32_t, kBlockWords>>(block.codes);
  std::array<uint32_t, kBits> lines{};
  for (int word = 0; word < kBlockWords; ++word)
    lines[word * kBits / 8] |= (words[word] >> 4 & 0x03030303) << word * kBits % 8;
  return lines;
}

void put_codes(const Format& format, const RowBlock& given, int64_t row, std::byte* block) {
  if (format.code_bits == 8) return interleave_units<4>(&given.codes, kBlockWords, row, block);
  const Sixteen nibbles = (given.codes[0] & 15) | given.codes[1] << 4;
  interleave_units<4>(&nibbles, 4, row, block);
  std::byte* const tops = block + 4 * kWordLineBytes;
  if (format.code_bits == 5) interleave_units<4>(top_bits<1>(given).data(), 1, row, tops);
  if (format.code_bits == 6) interleave_units<4>(top_bits<2>(given).data(), 2, row, tops);
}

void put_scales(const Format& format, const RowBlock& given, int64_t row, std::byte* header, std::byte* block) {
  std::byte* const arrays = block + format.value_bytes();
  switch (format.scales) {
    case Scales::fp32: return interleave_units<4>(&given.scales, 1, row, arrays);
    case Scales::e8m0: return interleave_units<1>(&given.scales, 1, row, arrays);
    case Scales::with_minima:
    case Scales::in_halves:
      interleave_units<2>(&given.header, format.scales == Scales::with_minima ? 2 : 1, row, header);
      return interleave_units<1>(&given.scales, 2, row, arrays);
    default: return interleave_units<2>(&given.scales, 1, row, arrays);
  }
}

// Packs up to kPackedBlocks of one row, into a panel that holds zeros there.
struct RowPacker {
  const Source& source;
  const Matrices& matrices;
  WeightFormat name;
  int64_t expert;
  int64_t row;
  int64_t first_block;
  int64_t blocks;

  const Format& format = matrices.format;
  std::byte* panel = matrices.panel(expert, row / kPanelRows);
  int64_t lane = row % kPanelRows;
  int64_t first_column = first_block * kBlockColumns;
  int64_t columns = std::min(kPackedColumns, matrices.columns - first_column);

  std::byte* block_at(int64_t block) const { return panel + matrices.layout.block(first_block + block); }
  std::byte* header_at(int64_t block) const { return panel + matrices.layout.header(first_block + block); }

  // read(b) gives the bth block from first_block on.
  template <class Read>
  void put_blocks(Read read) const {
    for (int64_t block = 0; block < blocks; ++block) {
      const RowBlock given = read(block);
      put_codes(format, given, lane, block_at(block));
      put_scales(format, given, lane, header_at(block), block_at(block));
    }
  }

  void pack_floats() const {
    const Tensor& values = source.values;
    const std::byte* const from = address_in(values, expert, row, first_column);
    std::array<float, kPackedColumns> floats;
    cpu::read_floats(values, from, columns, floats.data());
    if (format.has_codes())
      return put_blocks([&](int64_t block) { return from_floats(name, &floats[block * kBlockColumns]); });
    // These formats have no scales, so their blocks run on into each other.
    if (name == WeightFormat::fp32) return interleave_units<4>(floats.data(), columns, lane, block_at(0));
    std::array<uint16_t, kPackedColumns + 1> halves;
    cpu::convert_row(DType::fp32, floats.data(), format.floats, halves.data(), columns);
    if (name == WeightFormat::fp16) return interleave_units<2>(halves.data(), columns, lane, block_at(0));
    halves[columns] = 0;
    interleave_units<4>(halves.data(), ceil_div(columns, 2), lane, block_at(0));
  }

  void pack_fp8() const {
    constexpr int64_t kSide = 128;  // of the square that shares a scale
    for (int64_t done = 0; done < columns; done += kSide) {
      const int64_t count = std::min(kSide, columns - done);
      std::array<uint8_t, kSide> codes{};
      std::memcpy(codes.data(), address_in(source.values, expert, row, first_column + done), count);
      interleave_units<2>(codes.data(), ceil_div(count, 2), lane, block_at(done / kBlockColumns));
      uint8_t largest = 0;
      for (const uint8_t code : codes) largest = std::max<uint8_t>(largest, code & Fp8E4M3::kNanCode);
      auto header = read_as<Fp8Header>(header_at(done / kBlockColumns));
      cpu::read_floats(source.scales, address_in(source.scales, expert, row / kSide, (first_column + done) / kSide), 1, &header.scale);
      header.rows_with_nan |= uint32_t{largest == Fp8E4M3::kNanCode} << lane;
      std::memcpy(header_at(done / kBlockColumns), &header, sizeof header);
    }
  }

  void pack() const {
    if (source.kind == Source::Kind::floats) return pack_floats();
    if (name == WeightFormat::fp8_block) return pack_fp8();
    const std::byte* const values = address_in(source.values, expert, row);
    if (source.kind == Source::Kind::gguf)
      return put_blocks([&](int64_t block) { return from_gguf(name, values, first_block + block); });
    put_blocks([&](int64_t block) {
      RowBlock result = from_nibbles(values + (first_block + block) * kBlockColumns / 2);
      std::copy_n(address_in(source.scales, expert, row, first_block + block), size_of(source.scales.dtype), result.scales.begin());
      return result;
    });
  }
};

// Calls body(expert, first row, rows, first block, blocks) for each few blocks of each panel.
template <class Body>
void for_each_panel_piece(const Matrices& matrices, const Context& context, Body body) {
  const int64_t panels = ceil_div(matrices.rows, kPanelRows);
  const int64_t items = matrices.experts * panels;
  const int workers = cpu::workers_for(items, 3 * matrices.layout.bytes(), context.threads);
  const InterruptCheck interrupt;
  parallel_for(context, workers, items, [&](int /*worker*/, int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item, interrupt()) {
      const int64_t first_row = item % panels * kPanelRows;
      const int64_t rows = std::min<int64_t>(kPanelRows, matrices.rows - first_row);
      for (int64_t block = 0; block < matrices.layout.blocks(); block += kPackedBlocks)
        body(item / panels, first_row, rows, block, std::min(kPackedBlocks, matrices.layout.blocks() - block));
    }
  });
}

}  // namespace

void pack(const Source& source, const PackedWeight& packed, const Context& context) {
  const Matrices matrices(packed);
  const PanelLayout& layout = matrices.layout;
  for_each_panel_piece(matrices, context, [&](int64_t expert, int64_t first_row, int64_t rows, int64_t first_block, int64_t blocks) {
    std::byte* const panel = matrices.panel(expert, first_row / kPanelRows);
    std::fill(panel + layout.header(first_block), panel + layout.block(first_block + blocks - 1) + matrices.format.block_bytes(), std::byte{0});
    for (int64_t row = first_row; row < first_row + rows; ++row)
      RowPacker{source, matrices, packed.format, expert, row, first_block, blocks}.pack();
  });
}

void unpack(const PackedWeight& packed, const Tensor& out, const Context& context) {
  const Matrices matrices(packed);
  const DecodePanel decode = cpu::kernels_for<Kernels>(base_of(cpu::active_isa())).decode(matrices.format);
  for_each_panel_piece(matrices, context, [&](int64_t expert, int64_t first_row, int64_t rows, int64_t first_block, int64_t blocks) {
    std::array<float, kPackedColumns * kPanelRows> decoded;
    decode({matrices.format, matrices.layout, matrices.panel(expert, first_row / kPanelRows), 0, kPanelRows,
            first_block, blocks, decoded.data(), kPanelRows});
    const int64_t first_column = first_block * kBlockColumns;
    const int64_t columns = std::min(kPackedColumns, matrices.columns - first_column);
    for (int64_t row = 0; row < rows; ++row) {
      auto* const to = reinterpret_cast<float*>(address_in(out, expert, first_row + row, first_column));
      for (int64_t column = 0; column < columns; ++column) to[column] = decoded[column * kPanelRows + row];
    }
  });
}

}  // namespace latentops::weights
