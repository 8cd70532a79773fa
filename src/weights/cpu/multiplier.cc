#include "weights/cpu/multiplier.h"

#include <algorithm>
#include <array>
#include <utility>

#include "rows/cpu/float_rows.h"

namespace latentops::weights {
namespace {

namespace gemm = cpu::gemm;

// Up to here, converting the weights again for each few tokens costs less than storing them.
constexpr int kMostStreamedTokens = 64;
// The same against a matrix unit.
constexpr int kMostStreamedBesideUnit = 4;
// Plain weights' dot products load more for each multiplication.
constexpr int kMostStreamedPlain = 32;

// Calls visit(patch, token, column) for each part of a tensor that a strip's sums stand for. The
// last two say where its sums start.
template <class Visit>
void for_each_patch(const PlacedStrip& strip, const Tensor& tensor, int64_t first_token, int tokens,
                    Visit visit) {
  RowWalk<1> walk({&tensor}, first_token);
  const int64_t step = byte_stride(tensor, -1);
  for (int64_t token = 0; token < tokens;) {
    const int64_t count = std::min(tokens - token, walk.run());
    for (const PlacedStrip::Run& run : strip.runs())
      visit(
          Patch{tensor.dtype, walk.row(0) + run.first_row * step, walk.stride(0), count, run.rows},
          token, run.column);
    token += count;
    walk.advance(count);
  }
}

// As Kernels::add_patch, for columns that are `step` bytes apart. The tokens are the inner loop, as
// they tend to be the neighbours in such a tensor.
void add_strided(const Patch& patch, int64_t step, float* sums) {
  visit_float(patch.type, [&]<class T>(T) {
    for (int64_t column = 0; column < patch.columns; ++column) {
      for (int64_t t = 0; t < patch.tokens; ++t)
        sums[t * kSumsPitch + column] +=
            to_float(*reinterpret_cast<const T*>(patch.data + t * patch.stride + column * step));
    }
  });
}

}  // namespace

int append_panels(Strip& strip, const Matrices& matrices, int64_t expert, int64_t first_row,
                  int64_t rows) {
  const int column = strip.count * kPanelRows + static_cast<int>(first_row % kPanelRows);
  for (int64_t panel = first_row / kPanelRows; panel * kPanelRows < first_row + rows; ++panel)
    strip.panels.at(strip.count++) = matrices.panel(expert, panel);
  return column;
}

void make_even(Strip& strip) {
  if (strip.count % 2 == 0) return;
  strip.panels.at(strip.count) = strip.panels[strip.count - 1];
  ++strip.count;
}

void PlacedStrip::place(const Matrices& matrices, int64_t expert, int64_t first_row,
                        const Strips& strips, int64_t number, int tokens) {
  count = 0;
  run_count_ = 0;
  // Runs that start inside a panel would each need two.
  const int all_runs = first_row % kPanelRows == 0 ? strips.runs(tokens) : 1;
  for (int i = 0; i < all_runs; ++i) {
    // Field by field. A copy of the whole would load what two stores have just written, and so wait
    // for every earlier store, among them the last task's results on their way to memory.
    const auto [start, rows] = strips.run(number, all_runs, i);
    if (rows == 0) continue;
    Run& run = runs_[run_count_++];
    run.first_row = start;
    run.rows = rows;
    run.column = append_panels(*this, matrices, expert, first_row + start, rows);
  }
  make_even(*this);
}

Product::Product(const PackedWeight& weight, Activations activations, DType x_type,
                 const cpu::Level& level)
    : matrices_(weight),
      rounds_(rounds_to_int8(activations, matrices_.format)),
      level_(level),
      kernels_(cpu::kernels_for<Kernels>(base_of(level.isa))),
      gemm_(gemm::choose(level, {.may_round_to_bf16 = x_type == DType::bf16 && !rounds_})) {
  // Rounded x promises the same bits in every batch, so it keeps to one way.
  if (rounds_ || matrices_.format.has_codes()) return;
  const DType type = matrices_.format.floats;
  most_streamed_ = gemm_.is_matrix_unit        ? kMostStreamedBesideUnit
                   : matrices_.format.is_plain ? kMostStreamedPlain
                                               : kMostStreamedTokens;
  // With the matrix kernel's own instruction, if that is a vector one and no weight is rounded.
  streams_in_bf16_ = gemm_.operand == DType::bf16 && !gemm_.is_matrix_unit &&
                     (type == DType::bf16 || type == DType::fp8_e4m3fn);
}

const Kernels& Product::kernels_for(DType operand) const {
  return operand == DType::bf16 ? cpu::kernels_for<Kernels>(level_.isa) : kernels_;
}

int64_t Product::token_bytes() const {
  const int64_t blocks = matrices_.layout.blocks();
  if (is_integer()) return blocks * int64_t{sizeof(RoundedBlock)};
  // An odd number of cache lines spreads the tokens over all of a cache's sets.
  return blocks * kBlockColumns * int64_t{sizeof(float)} + cpu::kLineBytes;
}

void Product::write_blocks(const TokenTile& tile, int token, int64_t first_block, int64_t blocks,
                           float* values) const {
  if (is_integer()) {
    auto* const to = reinterpret_cast<RoundedBlock*>(tile.data) + first_block * tile.size + token;
    return kernels_.round(values, blocks, matrices_.format.coding(), to, tile.size);
  }
  for (int64_t block = 0; rounds_ && block < blocks; ++block) {
    float* const first = values + block * kBlockColumns;
    RoundedBlock rounded;
    kernels_.round(first, 1, {}, &rounded, 1);
    std::ranges::transform(rounded.codes, first, [&](float code) { return code * rounded.scale; });
  }
  const DType type = operand(tile.batch);
  kernels_.store(values, nullptr, blocks * kBlockColumns, type,
                 tile.data + token * token_bytes() + first_block * kBlockColumns * size_of(type));
}

void Product::write_token(const TokenTile& tile, int token, const Tensor& x,
                          const std::byte* row) const {
  constexpr int64_t kPiece = 2048;
  alignas(cpu::kLineBytes) std::array<float, kPiece> values;
  for (int64_t first = 0; first < matrices_.columns; first += kPiece) {
    const int64_t count = std::min(kPiece, matrices_.columns - first);
    cpu::read_floats(x, row + first * byte_stride(x, -1), count, values.data());
    const int64_t blocks = ceil_div(count, kBlockColumns);
    std::fill(values.data() + count, values.data() + blocks * kBlockColumns, 0);
    write_blocks(tile, token, first / kBlockColumns, blocks, values.data());
  }
}

void Product::copy_rounded(const TokenTile& from, int from_token, const TokenTile& to,
                           int to_token) const {
  const auto* const source = reinterpret_cast<const RoundedBlock*>(from.data) + from_token;
  auto* const target = reinterpret_cast<RoundedBlock*>(to.data) + to_token;
  for (int64_t block = 0; block < matrices_.layout.blocks(); ++block)
    target[block * to.size] = source[block * from.size];
}

void Product::store(const PlacedStrip& strip, float* sums, int tokens, const Epilogue& epilogue,
                    const Tensor& out, int64_t first_token) const {
  if (const Tensor* const residual = epilogue.residual) {
    const int64_t step = byte_stride(*residual, -1);
    for_each_patch(strip, *residual, first_token, tokens,
                   [&](const Patch& patch, int64_t token, int column) {
                     float* const to = sums + token * kSumsPitch + column;
                     step == size_of(patch.type) ? kernels_.add_patch(patch, to)
                                                 : add_strided(patch, step, to);
                   });
  }
  alignas(cpu::kLineBytes) std::array<float, kSumsPitch> biases;
  const float* bias = nullptr;
  if (const Tensor* const given = epilogue.bias) {
    bias = biases.data();
    biases.fill(0);
    for (const PlacedStrip::Run& run : strip.runs())
      cpu::read_floats(
          *given,
          static_cast<const std::byte*>(given->data) + run.first_row * byte_stride(*given, -1),
          run.rows, &biases[run.column]);
  }
  if (epilogue.nonlinearity != Nonlinearity::none)
    kernels_.activate(epilogue.nonlinearity, std::exchange(bias, nullptr), tokens,
                      int64_t{strip.count} * kPanelRows, sums);
  for_each_patch(strip, out, first_token, tokens,
                 [&](const Patch& patch, int64_t token, int column) {
                   kernels_.store_patch(sums + token * kSumsPitch + column,
                                        bias != nullptr ? bias + column : nullptr, patch);
                 });
}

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
  std::fill_n(sums_, tile.size * kSumsPitch, 0);
  if (product_.matrices_.columns == 0) return sums_;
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
  if (!is_integer && !product_.streams(tile.batch))
    return multiply_blocked(strip, next, tile, sums);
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
    decode_panel({matrices.format, matrices.layout, strip.panels[(first_row + row) / kPanelRows],
                  first_row % kPanelRows, std::min(kernel.max_n, kPanelRows), first_block, blocks,
                  decoded_ + row, kernel.max_n});
  }
  if (kernel.reorder_b != nullptr)
    kernel.reorder_b(decoded_, kernel.max_n, blocks * kBlockColumns, decoded_);
}

// Has the matrix kernel prefetch these blocks of the panels that its rows lie in.
void Multiplier::list_next_piece(const Strip& strip, int first_row, int64_t first_block,
                                 int64_t blocks) {
  ahead_.clear();
  if (product_.matrices_.format.is_plain) return;  // Its decoder prefetches.
  if (first_row >= strip.count * kPanelRows || first_row % kPanelRows != 0) return;
  const PanelLayout& layout = product_.matrices_.layout;
  const int64_t begin = first_block == 0 ? 0 : layout.block(first_block);
  const int64_t end = std::min(layout.block(first_block + blocks), layout.bytes());
  const auto* const panels = &strip.panels[first_row / kPanelRows];
  const uintptr_t to_second =
      product_.gemm_.max_n > kPanelRows
          ? reinterpret_cast<uintptr_t>(panels[1]) - reinterpret_cast<uintptr_t>(panels[0])
          : 0;
  ahead_.add(panels[0] + begin, end - begin, to_second);
}

void Multiplier::multiply_blocked(const Strip& strip, const Strip& next, const TokenTile& tile,
                                  float* sums) {
  const int count = tile.size;
  const gemm::Kernel& kernel = product_.gemm_;
  setup_.use(kernel);
  const auto padded = static_cast<int>(round_up(count, kernel.mr));
  std::array<const std::byte*, kMostTileTokens> tokens;
  static_assert(kMostTileTokens % gemm::kMaxStep == 0);
  for (int t = 0; t < padded; ++t)
    tokens[t] = tile.data + std::min(t, count - 1) * product_.token_bytes();

  const int rows = strip.count * kPanelRows;
  const int width = kernel.max_n;
  const int64_t all_blocks = product_.matrices_.layout.blocks();
  const int64_t step = kernel.kc / kBlockColumns;
  for (int64_t block = 0; block < all_blocks; block += step) {
    const int64_t blocks = std::min(step, all_blocks - block);
    for (int row = 0; row < rows; row += width) {
      decode(strip, row, block, blocks);
      block + step < all_blocks ? list_next_piece(strip, row, block + step, step)
                                : list_next_piece(next, row, 0, step);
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
    for (int64_t t = 0; t < count; ++t)
      std::copy_n(panel_sums_ + int64_t{row} * padded + t * width, width,
                  sums + t * kSumsPitch + row);
  }
}

}  // namespace latentops::weights
