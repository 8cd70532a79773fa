#include "weights/cpu/multiplier.h"

#include <algorithm>
#include <array>
#include <utility>

namespace latentops::weights {

namespace gemm = cpu::gemm;

Multiplier::Multiplier(const Product& product, int most_tokens, Arena& arena) : product_(product) {
  sums_ = arena.take<float>(most_tokens * kSumsPitch);
  if (product.is_integer()) return;
  decoded_ = arena.take<float>(gemm::kMaxKcWords * gemm::kMaxPanel);
  panel_sums_ = arena.take<float>(round_up(most_tokens, gemm::kMaxStep) * kSumsPitch);
  ahead_ = cpu::PrefetchList(arena);
}

MultiplyStrip Multiplier::integer_kernel(int tokens) const {
  const cpu::Level& level = product_.level_;
  for (const cpu::Isa isa : {level.isa, base_of(level.isa)}) {
    for (const IntegerKernel& kernel : cpu::kernels_for<Kernels>(isa).integer) {
      if (cpu::includes(level.features, kernel.needs) && tokens >= kernel.wins_from)
        return kernel.for_format(product_.matrices_.format);
    }
  }
  no_kernel_for("an integer product with no tokens");
}

float* Multiplier::multiply(const Strip& strip, const Strip& next, const TokenTile& tile) {
  const bool is_empty = product_.matrices_.columns == 0;
  if (!is_empty && !product_.is_integer() && !product_.streams(tile.batch)) {
    multiply_blocked(strip, next, tile);
    return sums_;
  }
  std::fill_n(sums_, tile.size * kSumsPitch, 0);
  if (is_empty) return sums_;
  if (!is_memory_bound(tile.size)) {
    multiply_into(strip, next, tile, sums_);
    return sums_;
  }
  // Two streams at a time. With more, one load instruction would take turns at several, and Zen 5's
  // stride prefetcher would then waste a fifth of the bandwidth.
  const auto pair_at = [](const Strip& from, int first) {
    return first < from.count ? Strip{{from.panels[first], from.panels[first + 1]}, 2} : Strip{};
  };
  for (int first = 0; first < strip.count; first += 2) {
    multiply_into(pair_at(strip, first),
                  first + 2 < strip.count ? pair_at(strip, first + 2) : pair_at(next, 0), tile,
                  sums_ + int64_t{first} * kPanelRows);
  }
  return sums_;
}

void Multiplier::multiply_into(const Strip& strip, const Strip& next, const TokenTile& tile,
                               float* sums) {
  const Matrices& matrices = product_.matrices_;
  const bool is_integer = product_.is_integer();
  if (std::exchange(kernel_tokens_, tile.size) != tile.size)
    kernel_ = is_integer
                  ? integer_kernel(tile.size)
                  : product_.kernels_for(product_.operand(tile.batch)).stream(matrices.format);
  kernel_({matrices.format, matrices.layout, strip, next, tile.data, product_.token_bytes(),
           tile.size, sums});
}

// The matrix kernel's B: as many rows as it takes, from first_row on.
void Multiplier::decode(const Strip& strip, int first_row, int64_t first_block,
                        int64_t blocks) const {
  const gemm::Kernel& kernel = product_.gemm_;
  const Matrices& matrices = product_.matrices_;
  const DecodePanel decode_panel = product_.kernels_for(kernel.operand).decode(matrices.format);
  for (int row = 0; row < kernel.max_n; row += kPanelRows) {
    decode_panel({.format = matrices.format,
                  .layout = matrices.layout,
                  .panel = strip.panels[(first_row + row) / kPanelRows],
                  .first_row = first_row % kPanelRows,
                  .rows = std::min(kernel.max_n, kPanelRows),
                  .first_block = first_block,
                  .blocks = blocks,
                  .to = decoded_ + row,
                  .pitch = kernel.max_n,
                  .caller_prefetches = true});
  }
  if (kernel.reorder_b != nullptr)
    kernel.reorder_b(decoded_, kernel.max_n, blocks * kBlockColumns, decoded_);
}

// Has the matrix kernel prefetch these blocks of the panels that its rows lie in.
void Multiplier::list_next_piece(const Strip& strip, int first_row, int64_t first_block,
                                 int64_t blocks) {
  ahead_.clear();
  if (first_row >= strip.count * kPanelRows || first_row % kPanelRows != 0) return;
  const PanelLayout& layout = product_.matrices_.layout;
  if (product_.matrices_.format.is_plain)
    return list_plain_piece(strip, first_row, first_block, blocks);
  const int64_t begin = first_block == 0 ? 0 : layout.block(first_block);
  const int64_t end = std::min(layout.block(first_block + blocks), layout.bytes());
  const auto* const panels = &strip.panels[first_row / kPanelRows];
  const uintptr_t to_second =
      product_.gemm_.max_n > kPanelRows
          ? reinterpret_cast<uintptr_t>(panels[1]) - reinterpret_cast<uintptr_t>(panels[0])
          : 0;
  ahead_.add(panels[0] + begin, end - begin, to_second);
}

// Lists `count` ranges of `bytes`, which are `pitch` apart, in fours.
void Multiplier::list_ranges(const std::byte* first, int64_t count, int64_t pitch, int64_t bytes) {
  for (int64_t i = 0; i < count; i += 4) ahead_.add(first + i * pitch, bytes, 2 * pitch, pitch);
}

// Each of a task's pieces prefetches an equal share of the tokens.
void Multiplier::list_upcoming(const TokenTile& tile, int64_t piece, int64_t pieces) {
  for (const Patch& patch : tile.upcoming) {
    const int64_t share = round_up(ceil_div(patch.tokens, pieces), 4);
    const int64_t first = piece * share;
    if (first < patch.tokens)
      list_ranges(patch.data + first * patch.stride, std::min(share, patch.tokens - first),
                  patch.stride, patch.columns * size_of(patch.type));
  }
}

void Multiplier::list_plain_piece(const Strip& strip, int first_row, int64_t first_block,
                                  int64_t blocks) {
  const Matrices& matrices = product_.matrices_;
  const PlainRows& plain = matrices.layout.plain;
  const int64_t first_column = first_block * kBlockColumns;
  const int64_t columns = std::min(blocks * kBlockColumns, plain.columns - first_column);
  const int rows = std::max(product_.gemm_.max_n, kPanelRows);
  const auto start = [&](int row) {
    return strip.panels[(first_row + row) / kPanelRows] + first_column * plain.column_pitch;
  };
  if (matrices.format.is_column_major)
    return list_ranges(start(0), columns, plain.column_pitch, rows * plain.pitch);
  for (int row = 0; row < rows; row += kPanelRows)
    list_ranges(start(row), kPanelRows, plain.pitch, columns * plain.column_pitch);
}

void Multiplier::multiply_blocked(const Strip& strip, const Strip& next, const TokenTile& tile) {
  const int count = tile.size;
  const gemm::Kernel& kernel = product_.gemm_;
  setup_.use(kernel);
  const auto padded = static_cast<int>(round_up(count, kernel.mr));
  std::array<const std::byte*, kMostNarrowTileTokens> tokens;
  static_assert(kMostNarrowTileTokens % gemm::kMaxStep == 0);
  const int64_t stride = tile.stride != 0 ? tile.stride : product_.token_bytes();
  for (int t = 0; t < padded; ++t) tokens[t] = tile.data + std::min(t, count - 1) * stride;

  const int rows = strip.count * kPanelRows;
  const int width = kernel.max_n;
  const int64_t all_blocks = product_.matrices_.layout.blocks();
  const int64_t step = kernel.kc / kBlockColumns;
  const int64_t pieces = ceil_div(all_blocks, step) * (rows / width);
  for (int64_t block = 0, piece = 0; block < all_blocks; block += step) {
    const int64_t blocks = std::min(step, all_blocks - block);
    for (int row = 0; row < rows; row += width) {
      decode(strip, row, block, blocks);
      block + step < all_blocks ? list_next_piece(strip, row, block + step, step)
                                : list_next_piece(next, row, 0, step);
      list_upcoming(tile, piece++, pieces);
      kernel.gemm_nt(
          {.a = {tokens.data(), block * kBlockColumns * size_of(kernel.operand), kernel.operand},
           .b = decoded_,
           .c = {panel_sums_ + int64_t{row} * padded, width},
           .m = count,
           .n = {0, width},
           .k = blocks * kBlockColumns,
           .adds = block > 0},
          ahead_);
      ahead_.ask_for_the_rest();  // Few tokens are done before the list is.
    }
  }
  for (int row = 0; row < rows; row += width) {
    auto* const panel = reinterpret_cast<std::byte*>(panel_sums_ + int64_t{row} * padded);
    product_.kernels_.copy_patch({DType::fp32, panel, width * gemm::kWordBytes, count, width},
                                 sums_ + row);
  }
}

}  // namespace latentops::weights
