// x W for each head, as in MLA's absorption of the key projection.
//
// The sum now runs over the weight's rows, which lie in the lanes. Once they are decoded, a block's
// columns are thus plain rows along the sum. The matrix layer takes those as A, and the tokens as
// B.
//
// For up to three tokens that copy does not pay. Each token then multiplies the weights as they are
// decoded, keeps a vector of sums for each column, and adds up its lanes at the end.
#include <algorithm>
#include <array>

#include "core/interrupt.h"
#include "cpu/gemm.h"
#include "cpu/parallel.h"
#include "ops/linear/op.h"
#include "rows/cpu/float_rows.h"
#include "weights/cpu/kernels.h"
#include "weights/cpu/tasks.h"

namespace latentops::ops::linear {
namespace {

namespace gemm = cpu::gemm;

// A task is one head, a few tokens, and a span of the result's columns.
struct TransposedPlan {
  static constexpr int64_t kSpanBlocks = 16;
  static constexpr int64_t kSpanColumns = kSpanBlocks * weights::kBlockColumns;
  static constexpr int64_t kTokens = 128;
  // The sum goes this many rows at a time, as much as a head of MLA has.
  static constexpr int64_t kDepth = 128;

  TransposedPlan(const Heads& given, int threads)
      : heads(given),
        matrices(heads.weight),
        tiles(ceil_div(heads.tokens(), kTokens)),
        spans(ceil_div(matrices.layout.blocks(), kSpanBlocks)),
        workers(
            workers_with(1, tasks(),
                         weights::workers_for_product(heads.count() * matrices.bytes(heads.rows),
                                                      4 + heads.tokens(), threads))) {}

  int64_t tasks() const { return heads.count() * tiles * spans; }

  const Heads& heads;
  weights::Matrices matrices;
  int64_t tiles;
  int64_t spans;
  int workers;
  const cpu::Level& level = cpu::active_level();
};

class TransposedWorker {
 public:
  TransposedWorker(const TransposedPlan& plan, Arena& arena)
      : plan_(plan),
        most_tokens_(
            round_up(std::min(plan.heads.tokens(), TransposedPlan::kTokens), gemm::kMaxPanel)),
        x_(arena.take<float>(gemm::kMaxPanel * kPitch)),
        packed_x_(arena.take<float>(most_tokens_ * TransposedPlan::kDepth)),
        decoded_(arena.take<float>(weights::kBlockColumns * kPitch)),
        sums_(arena.take<float>(most_tokens_ * TransposedPlan::kSpanColumns)),
        row_(arena.take<float>(TransposedPlan::kSpanColumns)) {}

  void run(int64_t task) {
    const Heads& heads = plan_.heads;
    head_ = task / plan_.spans / plan_.tiles;
    first_token_ = task / plan_.spans % plan_.tiles * TransposedPlan::kTokens;
    tokens_ = std::min(TransposedPlan::kTokens, heads.tokens() - first_token_);
    first_block_ = task % plan_.spans * TransposedPlan::kSpanBlocks;
    blocks_ = std::min(TransposedPlan::kSpanBlocks, plan_.matrices.layout.blocks() - first_block_);
    const bool has_whole_panels =
        (heads.first_row_of(head_) | heads.rows) % weights::kPanelRows == 0;
    if (heads.tokens() <= kMostInLanes && has_whole_panels &&
        heads.rows <= gemm::kMaxPanel * kPitch)
      return multiply_in_lanes();
    kernel_ = &gemm::choose(plan_.level, {.n = tokens_});
    // Steps start on a panel's edge. The first may thus have rows that are not the head's.
    const int64_t begin = heads.first_row_of(head_);
    const int64_t first_step = begin / weights::kPanelRows * weights::kPanelRows;
    int64_t row = first_step;
    do {
      const int64_t end = std::min(row + TransposedPlan::kDepth, begin + heads.rows);
      const Step step{row, std::max(begin, row) - row, end - row};
      pack_x(step, std::max(begin, row) - begin);
      for (int64_t block = 0; block < blocks_; ++block) add_block(step, block, row > first_step);
      row = end;
    } while (row < begin + heads.rows);
    write();
  }

 private:
  static constexpr int64_t kPitch = TransposedPlan::kDepth + gemm::kMaxLanes;

  static constexpr int64_t kMostInLanes = 3;

  // Of the rows from `row` on, [begin, end) are in the sum. Both operands are zero elsewhere.
  struct Step {
    int64_t row;
    int64_t begin;
    int64_t end;

    int64_t depth() const {
      return std::max<int64_t>(round_up(end, gemm::kMaxStep), gemm::kMaxStep);
    }
    void clear_outside(float* values) const {
      std::fill(values, values + begin, 0);
      std::fill(values + end, values + depth(), 0);
    }
  };

  const std::byte* panel_of(int64_t row) const {
    return plan_.matrices.panel(plan_.heads.matrix_of(head_), row / weights::kPanelRows);
  }

  void store_row(std::byte* to) const {
    const int64_t first = first_block_ * weights::kBlockColumns;
    const DType type = plan_.heads.out.dtype;
    kernels_.store(row_, nullptr,
                   std::min(TransposedPlan::kSpanColumns, plan_.matrices.columns - first), type,
                   to + first * size_of(type));
  }

  void multiply_in_lanes() const {
    const Heads& heads = plan_.heads;
    const weights::Matrices& matrices = plan_.matrices;
    const Tensor x = heads.head_of(heads.x, head_);
    const Tensor out = heads.head_of(heads.out, head_);
    const weights::DecodePanel accumulate = kernels_.accumulate_transposed(matrices.format);
    // The sums of so many blocks stay in L1. The same blocks of the next head are prefetched.
    constexpr int64_t kBlocks = 4;
    const int64_t next = std::min(head_ + 1, heads.count() - 1);
    const int64_t ahead =
        matrices.panel(heads.matrix_of(next), heads.first_row_of(next) / weights::kPanelRows) -
        panel_of(heads.first_row_of(head_));
    std::fill_n(sums_, kBlocks * weights::kBlockColumns * gemm::kMaxLanes, 0);
    RowWalk<2> walk({&x, &out}, 0);
    for (int64_t token = 0; token < tokens_; ++token, walk.advance(1)) {
      cpu::read_floats(x, walk.row(0), x_);
      for (int64_t block = 0; block < blocks_; block += kBlocks) {
        const int64_t blocks = std::min(kBlocks, blocks_ - block);
        for (int64_t row = 0; row < heads.rows; row += weights::kPanelRows) {
          accumulate({matrices.format, matrices.layout, panel_of(heads.first_row_of(head_) + row),
                      0, weights::kPanelRows, first_block_ + block, blocks, sums_, 0,
                      token == 0 ? ahead : 0, x_ + row});
        }
        kernels_.take_lane_sums(sums_, blocks * weights::kBlockColumns,
                                row_ + block * weights::kBlockColumns);
      }
      store_row(walk.row(1));
    }
  }

  // Calls body(first token, tokens, width) for each panel of the matrix kernel.
  template <class Body>
  void for_each_token_panel(Body body) const {
    for (int64_t first = 0; first < tokens_; first += kernel_->max_n) {
      const auto count = static_cast<int>(std::min<int64_t>(kernel_->max_n, tokens_ - first));
      body(first, count, static_cast<int>(round_up(count, kernel_->nr)));
    }
  }

  void pack_x(const Step& step, int64_t first_value) const {
    const Tensor x = plan_.heads.head_of(plan_.heads.x, head_);
    RowWalk<1> walk({&x}, first_token_);
    for_each_token_panel([&](int64_t first, int count, int width) {
      for (int t = 0; t < count; ++t, walk.advance(1)) {
        cpu::read_floats(x, walk.row(0) + first_value * byte_stride(x, -1), step.end - step.begin,
                         x_ + t * kPitch + step.begin);
        step.clear_outside(x_ + t * kPitch);
      }
      std::fill(x_ + count * kPitch, x_ + width * kPitch, 0);
      kernel_->pack_b({reinterpret_cast<std::byte*>(x_), kPitch * gemm::kWordBytes}, width,
                      step.depth(), packed_x_ + first * TransposedPlan::kDepth);
    });
  }

  void add_block(const Step& step, int64_t block, bool adds) const {
    using weights::kBlockColumns;
    using weights::kPanelRows;
    const weights::Matrices& matrices = plan_.matrices;
    for (int64_t row = 0; row < step.end; row += kPanelRows) {
      decode_({matrices.format, matrices.layout, panel_of(step.row + row), 0, kPanelRows,
               first_block_ + block, 1, decoded_ + row, kPitch,
               2 * matrices.layout.mean_block_bytes()});
    }
    std::array<const std::byte*, kBlockColumns> columns;
    for (int c = 0; c < kBlockColumns; ++c) {
      if (step.end - step.begin < step.depth()) step.clear_outside(decoded_ + c * kPitch);
      columns[c] = reinterpret_cast<const std::byte*>(decoded_ + c * kPitch);
    }
    cpu::PrefetchList nothing;
    for_each_token_panel([&](int64_t first, int count, int width) {
      kernel_->gemm_nt(
          {.a = {columns.data()},
           .b = packed_x_ + first * TransposedPlan::kDepth,
           .c = {sums_ + first * TransposedPlan::kSpanColumns + block * kBlockColumns * width,
                 width},
           .m = kBlockColumns,
           .n = {0, count},
           .k = step.depth(),
           .adds = adds},
          nothing);
    });
  }

  void write() const {
    const Tensor out = plan_.heads.head_of(plan_.heads.out, head_);
    RowWalk<1> walk({&out}, first_token_);
    for_each_token_panel([&](int64_t first, int count, int width) {
      const float* const sums = sums_ + first * TransposedPlan::kSpanColumns;
      for (int t = 0; t < count; ++t, walk.advance(1)) {
        for (int64_t c = 0; c < blocks_ * weights::kBlockColumns; ++c)
          row_[c] = sums[c * width + t];
        store_row(walk.row(0));
      }
    });
  }

  const TransposedPlan& plan_;
  const weights::Kernels& kernels_ = cpu::kernels_for<weights::Kernels>(base_of(plan_.level.isa));
  weights::DecodePanel decode_ = kernels_.decode(plan_.matrices.format);
  int64_t most_tokens_;
  float* x_;         // a panel of tokens, before it is packed
  float* packed_x_;  // [panels of tokens][kDepth][width]
  float* decoded_;   // [a block's columns][kPitch]
  float* sums_;      // [panels of tokens][kSpanColumns][width]
  float* row_;

  // The task at hand.
  const gemm::Kernel* kernel_ = nullptr;
  int64_t head_ = 0;
  int64_t first_token_ = 0;
  int64_t tokens_ = 0;
  int64_t first_block_ = 0;
  int64_t blocks_ = 0;
};

}  // namespace

size_t transposed_workspace(const Heads& heads, const Context& context) {
  const TransposedPlan plan(heads, context.threads);
  return plan.workers * cpu::bytes_of<weights::Spaced<TransposedWorker>>(plan);
}

void run_transposed(const Heads& heads, const Context& context) {
  const TransposedPlan plan(heads, context.threads);
  const InterruptCheck interrupt;
  cpu::parallel_with<weights::Spaced<TransposedWorker>>(
      plan, Arena(context.workspace), context, plan.workers, plan.tasks(),
      [&](TransposedWorker& worker, int64_t begin, int64_t end) {
        for (; begin < end; ++begin, interrupt()) worker.run(begin);
      });
}

}  // namespace latentops::ops::linear
