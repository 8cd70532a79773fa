#include "weights/cpu/pack.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "core/interrupt.h"
#include "core/walk.h"
#include "cpu/parallel.h"
#include "rows/cpu/float_rows.h"
#include "weights/cpu/kernels.h"
#include "weights/cpu/quantise.h"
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
[[gnu::always_inline]] inline void interleave_units(const void* from, int64_t count, int64_t row,
                                                    std::byte* to) {
  for (int64_t i = 0; i < count; ++i)
    std::memcpy(to + (i * kPanelRows + row) * kBytes,
                static_cast<const std::byte*>(from) + i * kBytes, kBytes);
}

// The bits above each nibble, as one word for each of their lines.
template <int kBits>
[[gnu::always_inline]] inline std::array<uint32_t, kBits> top_bits(const RowBlock& block) {
  const auto words = std::bit_cast<std::array<uint32_t, kBlockWords>>(block.codes);
  std::array<uint32_t, kBits> lines{};
  for (int word = 0; word < kBlockWords; ++word)
    lines[word * kBits / 8] |= (words[word] >> 4 & 0x03030303) << word * kBits % 8;
  return lines;
}

[[gnu::always_inline]] inline void put_codes(const Format& format, const RowBlock& given,
                                             int64_t row, std::byte* block) {
  if (format.code_bits == 8) return interleave_units<4>(&given.codes, kBlockWords, row, block);
  const Sixteen nibbles = (given.codes[0] & 15) | given.codes[1] << 4;
  interleave_units<4>(&nibbles, 4, row, block);
  std::byte* const tops = block + 4 * kWordLineBytes;
  if (format.code_bits == 5) interleave_units<4>(top_bits<1>(given).data(), 1, row, tops);
  if (format.code_bits == 6) interleave_units<4>(top_bits<2>(given).data(), 2, row, tops);
}

[[gnu::always_inline]] inline void put_scales(const Format& format, const RowBlock& given,
                                              int64_t row, std::byte* header, std::byte* block) {
  std::byte* const arrays = block + format.value_bytes();
  switch (format.scales) {
    case Scales::fp32: return interleave_units<4>(&given.scales, 1, row, arrays);
    case Scales::e8m0: return interleave_units<1>(&given.scales, 1, row, arrays);
    case Scales::with_minima:
    case Scales::per_16_columns:
      interleave_units<2>(&given.header, format.scales == Scales::with_minima ? 2 : 1, row, header);
      return interleave_units<1>(&given.scales, 2, row, arrays);
    default: return interleave_units<2>(&given.scales, 1, row, arrays);
  }
}

// Packs up to kPackedBlocks of one row, into a panel that holds zeros there.
template <WeightFormat kName>
struct RowPacker {
  static constexpr Format kFormat = format_of(kName);
  static constexpr PanelLayout kLayout{kFormat, 0};

  const Source& source;
  const Matrices& matrices;
  int64_t expert;
  int64_t row;
  int64_t first_block;
  int64_t blocks;

  std::byte* panel = matrices.panel(expert, row / kPanelRows);
  int64_t lane = row % kPanelRows;
  int64_t first_column = first_block * kBlockColumns;
  int64_t columns = std::min(kPackedColumns, matrices.columns - first_column);

  std::byte* block_at(int64_t block) const { return panel + kLayout.block(first_block + block); }
  std::byte* header_at(int64_t block) const { return panel + kLayout.header(first_block + block); }

  // read(b) gives the bth block from first_block on.
  template <class Read>
  void put_blocks(Read read) const {
    for (int64_t block = 0; block < blocks; ++block) {
      const RowBlock given = read(block);
      put_codes(kFormat, given, lane, block_at(block));
      put_scales(kFormat, given, lane, header_at(block), block_at(block));
    }
  }

  void pack_floats() const {
    const Tensor& values = source.values;
    const std::byte* const from = address_in(values, expert, row, first_column);
    std::array<float, kPackedColumns> floats;
    cpu::read_floats(values, from, columns, floats.data());
    if (kFormat.has_codes())
      return put_blocks(
          [&](int64_t block) { return from_floats(kName, &floats[block * kBlockColumns]); });
    // These formats have no scales, so their blocks run on into each other.
    if (kName == WeightFormat::fp32)
      return interleave_units<4>(floats.data(), columns, lane, block_at(0));
    std::array<uint16_t, kPackedColumns + 1> halves;
    cpu::convert_row(DType::fp32, floats.data(), kFormat.floats, halves.data(), columns);
    if (kName == WeightFormat::fp16)
      return interleave_units<2>(halves.data(), columns, lane, block_at(0));
    halves[columns] = 0;
    interleave_units<4>(halves.data(), ceil_div(columns, 2), lane, block_at(0));
  }

  void pack_fp8(const std::byte* values) const {
    std::array<uint32_t, kPackedColumns / 4> words{};
    std::memcpy(words.data(), values, columns);
    for (uint32_t& word : words)
      word = (word & 0xff0000ff) | (word >> 8 & 0xff00) | (word << 8 & 0xff0000);
    for (int64_t block = 0; block < blocks; ++block)
      interleave_units<4>(&words[block * kBlockWords], kBlockWords, lane, block_at(block));
  }

  // Once all the panel's rows are there.
  void write_fp8_headers() const {
    constexpr int64_t kSide = 128;  // of the square that shares a scale
    constexpr int64_t kSharing = kSide / kBlockColumns;
    for (int64_t first = 0; first < blocks; first += kSharing) {
      Fp8Header header{};
      cpu::read_floats(
          source.scales,
          address_in(source.scales, expert, row / kSide, (first_block + first) / kSharing), 1,
          &header.scale);
      for (int64_t block = first; block < std::min(first + kSharing, blocks); ++block) {
        // Adding 1 turns NaN into 0, and the subnormal numbers into 8 or less.
        uint8_t least = UINT8_MAX;
        for (const std::byte code : std::span(block_at(block), kFormat.value_bytes()))
          least = std::min<uint8_t>(least, (static_cast<uint8_t>(code) + 1) & 0x7f);
        header.special_blocks |= uint32_t{least <= 8} << (block - first);
      }
      std::memcpy(header_at(first), &header, sizeof header);
    }
  }

  // So many columns take this many bytes of the source's values, unless those are floats.
  int64_t source_bytes(int64_t count) const {
    if (source.kind == Source::Kind::gguf)
      return count / kFormat.column_step() * kFormat.gguf_bytes;
    return kFormat.has_codes() ? count / 2 : count;
  }

  using Gathered = std::array<std::byte, 2 * kPackedColumns>;
  const std::byte* dense_values(Gathered& room) const {
    const int64_t size = size_of(source.values.dtype);
    const int64_t stride = byte_stride(source.values, -1);
    const std::byte* const first = address_in(source.values, expert, row);
    if (stride == size) return first + source_bytes(first_column);
    for (int64_t at = 0; at < std::min(source_bytes(columns), std::ssize(room)); at += size)
      std::copy_n(first + (source_bytes(first_column) + at) / size * stride, size,
                  room.data() + at);
    return room.data();
  }

  void pack() const {
    if (kFormat.is_made_from_floats() && source.kind == Source::Kind::floats) return pack_floats();
    Gathered room;
    const std::byte* const values = dense_values(room);
    if constexpr (kName == WeightFormat::fp8_block) {
      pack_fp8(values);
    } else if (kFormat.is_made_from_blocks() && source.kind == Source::Kind::gguf) {
      put_blocks([&](int64_t block) { return from_gguf(kName, values, block); });
    } else if (kFormat.is_made_from_scaled()) {
      put_blocks([&](int64_t block) {
        RowBlock result = from_nibbles(values + block * kBlockColumns / 2);
        std::memcpy(&result.scales, address_in(source.scales, expert, row, first_block + block),
                    (kFormat.block_bytes() - kFormat.value_bytes()) / kPanelRows);
        return result;
      });
    }
  }
};

template <WeightFormat kName>
void pack_rows(const Source& source, const Matrices& matrices, int64_t expert, int64_t first_row,
               int64_t rows, int64_t first_block, int64_t blocks) {
  RowPacker<kName> packer{source, matrices, expert, first_row, first_block, blocks};
  std::fill(packer.header_at(0), packer.block_at(blocks - 1) + matrices.format.block_bytes(),
            std::byte{0});
  for (; packer.lane < rows; ++packer.lane, ++packer.row) packer.pack();
  packer.row = first_row;
  if constexpr (kName == WeightFormat::fp8_block) packer.write_fp8_headers();
}

template <size_t... kNumber>
constexpr auto row_packers(std::index_sequence<kNumber...> /*each*/) {
  return std::array{pack_rows<WeightFormat{kNumber}>...};
}

// Calls body(expert, first row, rows, first block, blocks) for each few blocks of each panel.
template <class Body>
void for_each_panel_piece(const Matrices& matrices, const Context& context, Body body) {
  const int64_t panels = ceil_div(matrices.rows, kPanelRows);
  const int64_t items = matrices.experts * panels;
  const int workers = cpu::workers_for(items, 3 * matrices.layout.bytes(), context.threads);
  const InterruptCheck interrupt;
  parallel_for(context, workers, items, [&](int /*worker*/, int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item, interrupt()) {
      // In the order in which a product with few tokens reads them; see Strips.
      const int64_t number = item % panels;
      const int64_t first_row =
          (matrices.experts > 1 ? number : number % 2 * ceil_div(panels, 2) + number / 2) *
          kPanelRows;
      const int64_t rows = std::min<int64_t>(kPanelRows, matrices.rows - first_row);
      for (int64_t block = 0; block < matrices.layout.blocks(); block += kPackedBlocks)
        body(item / panels, first_row, rows, block,
             std::min(kPackedBlocks, matrices.layout.blocks() - block));
    }
  });
}

}  // namespace

void pack(const Source& source, const PackedWeight& packed, const Context& context) {
  const Matrices matrices(packed);
  const auto pack_some = row_packers(std::make_index_sequence<kFormats.size()>{})
                             .at(static_cast<size_t>(packed.format));
  for_each_panel_piece(matrices, context,
                       [&](auto... where) { pack_some(source, matrices, where...); });
}

void unpack(const PackedWeight& packed, const Tensor& out, const Context& context) {
  const Matrices matrices(packed);
  const DecodePanel decode =
      cpu::kernels_for<Kernels>(base_of(cpu::active_isa())).decode(matrices.format);
  for_each_panel_piece(
      matrices, context,
      [&](int64_t expert, int64_t first_row, int64_t rows, int64_t first_block, int64_t blocks) {
        std::array<float, kPackedColumns * kPanelRows> decoded;
        decode({matrices.format, matrices.layout, matrices.panel(expert, first_row / kPanelRows), 0,
                kPanelRows, first_block, blocks, decoded.data(), kPanelRows});
        const int64_t first_column = first_block * kBlockColumns;
        const int64_t columns = std::min(kPackedColumns, matrices.columns - first_column);
        for (int64_t row = 0; row < rows; ++row) {
          auto* const to =
              reinterpret_cast<float*>(address_in(out, expert, first_row + row, first_column));
          for (int64_t column = 0; column < columns; ++column)
            to[column] = decoded[column * kPanelRows + row];
        }
      });
}

void unpack_rows(const PackedWeight& packed, const Tensor& ids, const Tensor& out,
                 const Context& context) {
  const Matrices matrices(packed);
  const auto& kernels = cpu::kernels_for<Kernels>(base_of(cpu::active_isa()));
  const DecodePanel decode = kernels.decode(matrices.format);
  const int workers = cpu::workers_for(ids.shape[0], matrices.layout.bytes(), context.threads);
  const InterruptCheck interrupt;
  parallel_for(context, workers, ids.shape[0], [&](int /*worker*/, int64_t begin, int64_t end) {
    std::array<float, kPackedColumns * kPanelRows> decoded;
    std::array<float, kPackedColumns> values;
    for (int64_t token = begin; token < end; ++token, interrupt()) {
      const int64_t row = index_at(ids, token);
      for (int64_t first = 0; first < matrices.columns; first += kPackedColumns) {
        const int64_t count = std::min(kPackedColumns, matrices.columns - first);
        decode({matrices.format, matrices.layout, matrices.panel(0, row / kPanelRows), 0,
                kPanelRows, first / kBlockColumns, ceil_div(count, kBlockColumns), decoded.data(),
                kPanelRows});
        for (int64_t i = 0; i < count; ++i) values[i] = decoded[i * kPanelRows + row % kPanelRows];
        kernels.store(values.data(), nullptr, count, out.dtype,
                      static_cast<std::byte*>(out.data) + token * byte_stride(out, 0) +
                          first * size_of(out.dtype));
      }
    }
  });
}

}  // namespace latentops::weights
