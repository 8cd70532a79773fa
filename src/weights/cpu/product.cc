// A Product's choice of kernel, and what it does before and after one: tiles of x, and the store.
#include <algorithm>
#include <array>
#include <utility>

#include "rows/cpu/float_rows.h"
#include "weights/cpu/multiplier.h"

namespace latentops::weights {
namespace {

// Up to here, converting the weights again for each few tokens costs less than storing them.
constexpr int kMostStreamedTokens = 64;
// The same against a matrix unit.
constexpr int kMostStreamedBesideUnit = 4;
// Plain weights load more for each multiplication.
constexpr int kMostStreamedPlain = 32;

int most_streamed(const Matrices& matrices, const cpu::gemm::Kernel& blocked) {
  if (blocked.is_matrix_unit) return kMostStreamedBesideUnit;
  if (!matrices.format.is_plain) return kMostStreamedTokens;
  if (matrices.format.is_column_major) return kMostStreamedPlain;
  // Dot products read all of x again for each four rows. They slow down as it outgrows L1, until
  // from about 12 tokens on a transposed copy of the weights is the cheaper way.
  constexpr int64_t kMostBytes = 72 << 10;
  const int64_t token_bytes = std::max<int64_t>(matrices.columns * size_of(blocked.operand), 1);
  return static_cast<int>(std::clamp<int64_t>(kMostBytes / token_bytes, 12, kMostStreamedPlain));
}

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
  // Runs that start inside a panel would each need two. In a column-major weight, neighbouring
  // panels share their cache lines and pages.
  const bool may_split = first_row % kPanelRows == 0 && !matrices.format.is_column_major;
  const int all_runs = may_split ? strips.runs(tokens) : 1;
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

void PlacedStrip::place(int64_t first_row, int64_t rows) {
  count = static_cast<int>(round_up(ceil_div(rows, kPanelRows), 2));
  runs_[0] = {{first_row, rows}, 0};
  run_count_ = 1;
}

Product::Product(const PackedWeight& weight, Activations activations, DType x_type,
                 const cpu::Level& level)
    : matrices_(weight),
      rounds_(rounds_to_int8(activations, matrices_.format)),
      level_(level),
      kernels_(cpu::kernels_for<Kernels>(base_of(level.isa))),
      gemm_(cpu::gemm::choose(level, {.may_round_to_bf16 = x_type == DType::bf16 && !rounds_})) {
  // Rounded x promises the same bits in every batch, so it keeps to one way.
  if (rounds_ || matrices_.format.has_codes()) return;
  const DType type = matrices_.format.floats;
  most_streamed_ = most_streamed(matrices_, gemm_);
  // With the matrix kernel's own instruction, if that is a vector one and no weight is rounded.
  streams_in_bf16_ = gemm_.operand == DType::bf16 && !gemm_.is_matrix_unit &&
                     !matrices_.format.is_column_major &&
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

bool Product::reads_in_place(const Tensor& x, int64_t batch) const {
  if (rounds_ || streams(batch) || x.dtype != gemm_.operand || gemm_.is_matrix_unit) return false;
  if (matrices_.columns % kBlockColumns != 0 || x.strides[-1] != 1) return false;
  // At a multiple of 2 KiB, the rows that a micro-kernel reads would crowd into two sets of L1.
  const RowWalk<1> walk({&x}, 0);
  return walk.run() == batch && walk.stride(0) % 2048 != 0;
}

void Product::round_into(const TokenTile& tile, int token, int64_t first_block, int64_t blocks,
                         const float* values) const {
  auto* const to = reinterpret_cast<RoundedBlock*>(tile.data) + first_block * tile.size + token;
  kernels_.round(values, blocks, matrices_.format.coding(), to, tile.size);
}

void Product::write_blocks(const TokenTile& tile, int token, int64_t first_block, int64_t blocks,
                           float* values) const {
  if (is_integer()) return round_into(tile, token, first_block, blocks, values);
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
  // A dense row of whole blocks needs no padding, and so in the right type no buffer either.
  if (x.strides[-1] == 1 && matrices_.columns % kBlockColumns == 0) {
    if (is_integer() && x.dtype == DType::fp32)
      return round_into(tile, token, 0, matrices_.layout.blocks(),
                        reinterpret_cast<const float*>(row));
    if (!rounds_ && x.dtype == operand(tile.batch)) {
      std::copy_n(row, matrices_.columns * size_of(x.dtype), tile.data + token * token_bytes());
      return;
    }
  }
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

}  // namespace latentops::weights
