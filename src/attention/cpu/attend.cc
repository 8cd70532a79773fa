// Attention on the CPU, as in FlashAttention. For each block of keys and each panel of queries:
//
//   gemm_qk          scores  = keys . queries
//   softmax_update   weights = exp(scores - the largest so far)
//   gemm_pv          sums    = sums * rescale + values^T weights
//
// and at the end, the sums are divided by the sum of the weights.
#include <cmath>
#include <cstring>

#include "attention/attention.h"
#include "attention/cpu/mask.h"
#include "attention/cpu/scorer.h"
#include "attention/cpu/softmax.h"
#include "attention/cpu/value_product.h"
#include "attention/cpu/workers.h"
#include "latentops/numbers.h"

namespace latentops::cpu {
namespace {

static_assert(kMaxBlockKeys <= gemm::kMaxTnDepth && gemm::kMaxPanel <= kMaxBatch);

// The most rows in a task. `tile` is the tunable size "queries". The rows' queries and sums should
// stay in L2, so wide heads get a half or a quarter of it; MLA's standard size allows for its width
// already. There is room for a full panel at least, so that a task can hold several key heads.
int most_rows_of(const Attention& attention, int64_t tile) {
  const Scoring& scoring = attention.scoring;
  const int64_t width = scoring.depth() + attention.values.width;
  const int64_t rows =
      !attention.has_own_values() || width <= 192 ? tile : tile / (width > 512 ? 4 : 2);
  const int64_t tokens = scoring.sequences.tokens;
  const int64_t one_panel = std::min<int64_t>(gemm::kMaxPanel, tokens * scoring.heads);
  return static_cast<int>(std::max(std::min(rows, tokens * scoring.group()), one_panel));
}

// Rows that are a multiple of 1 KiB apart would compete for a few sets of L1.
int64_t pitch_for(int64_t columns) {
  const int64_t pitch = round_up(columns, gemm::kMaxLanes);
  return pitch % 256 == 0 ? pitch + gemm::kMaxLanes : pitch;
}

// What all workers share. Construction only lays out the workspace.
struct AttendPlan {
  AttendPlan(const Attention& given, const Context& context, Arena& arena)
      : attention(given),
        scoring(given.scoring),
        scale(static_cast<float>(scoring.scale), given.mask != nullptr),
        columns(given.out.width),
        pitch(pitch_for(columns)),
        block_keys(static_cast<int>(context.tiles[0])),
        most_rows(most_rows_of(given, context.tiles[1])),
        state_bytes(round_up(most_rows, gemm::kMaxLanes) * (2 + pitch) * sizeof(float)),
        footprints{Footprint({scoring.keys.data(), &scoring.keys[1], &given.values}),
                   Footprint({scoring.extra_keys.data(), &scoring.extra_keys[1]})},
        schedule(scoring, most_rows, gemm::kMaxPanel, scoring.depth() + columns, state_bytes,
                 context.threads, arena) {}

  // It follows from the sequence's own sizes, so that bits do not depend on the batch.
  const gemm::Kernel& kernel_for(int64_t rows_of_a_key_head) const {
    return gemm::choose(
        level, {rows_of_a_key_head, scoring.keys[0].type, scoring.queries[0].type == DType::bf16});
  }

  // With several key heads to a task, a whole block and the next would overflow L2. A third of the
  // standard 96 keys fits. Wide 16-bit keys are read a quarter faster still in blocks of 8. But
  // every block rescales every row's sums, so they take 8 keys for each row, up to that third.
  //
  // The test is on all the key heads and not on the task's: those depend on the count of threads,
  // and the size of a block changes bits.
  int block_keys_for(const gemm::Kernel& kernel, int64_t rows_of_a_key_head) const {
    if (!kernel.takes_lane_ranges || scoring.key_heads == 1) return block_keys;
    if (scoring.depth() < 128 || size_of(scoring.keys[0].type) != 2) return block_keys / 3;
    return static_cast<int>(std::min<int64_t>(block_keys / 3, 8 * rows_of_a_key_head));
  }

  // The most rows to a key head that still take the few-rows kernel.
  int few_rows() const {
    int rows = gemm::kMaxLanes;
    while (rows > 0 && !kernel_for(rows).takes_lane_ranges) --rows;
    return rows;
  }

  const Attention& attention;
  const Scoring& scoring;
  const Level& level = active_level();
  bool are_in_runs = scoring.sequences.order != KeyOrder::listed;
  ScoreScale scale;
  int64_t columns;
  int64_t pitch;  // of a row of results
  int block_keys;
  int most_rows;
  size_t state_bytes;
  std::array<Footprint, kMaxCaches> footprints;
  Schedule schedule;
};

// A state holds one of these for each panel of the task.
struct PanelState {
  PanelState(std::byte* state, const PanelRows& panel, int64_t pitch) {
    float* const first = reinterpret_cast<float*>(state) + panel.first * (2 + pitch);
    stats = {first, first + panel.width};
    sums = {stats.sum + panel.width, panel.width, pitch};
  }

  SoftmaxStats stats;
  gemm::Sums sums;
};

class AttendWorker {
 public:
  AttendWorker(const AttendPlan& plan, Arena& arena)
      : plan_(plan),
        attention_(plan.attention),
        scorer_(plan.scoring, plan.most_rows, plan.block_keys, arena),
        own_values_(attention_.values, plan.block_keys, arena),
        value_product_(plan.columns, plan.block_keys, arena),
        mask_(attention_.mask, plan.most_rows, arena),
        spare_state_(arena.take(static_cast<int64_t>(plan.state_bytes))),
        visible_(arena.take<KeyRange>(plan.most_rows)),
        results_(arena.take<float>(gemm::kMaxPanel * plan.pitch)) {}

  const gemm::Kernel& start(const Task& task) {
    const int64_t rows = task.queries * plan_.scoring.group();
    const gemm::Kernel& kernel = plan_.kernel_for(rows);
    if (std::exchange(kernel_, &kernel) != &kernel) prepare();
    is_one_panel_ = task.rows <= kernel.max_n;
    // Pieces change the order of the sums, so they must not depend on how threads slice the
    // queries.
    may_cut_ = rows <= kernel.max_n;
    block_keys_ = plan_.block_keys_for(kernel, rows);
    scorer_.pack_queries(task);
    for_each_row(task, plan_.scoring.group(), 0, task.rows, [&](int r, int64_t query, int64_t) {
      visible_[r] = plan_.scoring.sequences.visible(query, task.queries, task.length);
    });
    return kernel;
  }

  int block_keys() const { return block_keys_; }

  std::byte* spare_state() const { return spare_state_; }

  void clear(const Task& task, std::byte* state) const {
    scorer_.for_each_panel(task, [&](const PanelRows& panel) {
      const SoftmaxStats stats = PanelState(state, panel, plan_.pitch).stats;
      std::fill_n(stats.largest, panel.width, -kInfinity);
      std::fill_n(stats.sum, (1 + plan_.pitch) * panel.width, 0);
    });
  }

  // During a task's last block there are no next keys. The list then has the task's results, and
  // the queries of the task that this worker is likely to get next: with few keys, those are most
  // of the traffic. If the sequence has only this task, they are in the CPU's caches anyway.
  void list_ahead(const Task& task, const KeyBlock& next, PrefetchList& ahead) const {
    plan_.footprints[next.cache].list(next, task.key_head, task.key_heads, ahead);
    const int64_t all_rows = task.queries * plan_.scoring.group();
    if (next.count > 0 || all_rows <= plan_.most_rows) return;
    list_rows(attention_.out, task, 0, task.rows, ahead);
    const int first = task.rows * plan_.schedule.workers();
    const auto count = std::clamp<int64_t>(all_rows - task.first_row - first, 0, task.rows);
    list_rows(plan_.scoring.queries[0], task, first, static_cast<int>(count), ahead);
  }

  void add(const Task& task, const KeyBlock& block, std::byte* state, PrefetchList& ahead) {
    if (attention_.mask != nullptr) {
      mask_.load(task, plan_.scoring.group(), block, visible_);
      if (!mask_.find_seen(0, task.rows)) return;
    }
    // Several panels share one key head, and one panel may have several.
    bool is_loaded = false;
    scorer_.turn_to(block.cache);
    scorer_.for_each_panel(task, [&](const PanelRows& panel) {
      const int keys = seen_by(panel.first + panel.count - 1, block).end;
      if (seen_by(panel.first, block).begin >= keys) return;
      const int rows_of_each = panel.count / task.key_heads;
      for (int i = 0; i < task.key_heads; ++i) {
        if (!is_loaded && (i == 0 || !scorer_.keys(0).move_to(task.key_head + i)))
          load_keys(block, task.key_head + i);
        scorer_.gemm_qk(panel, {i * rows_of_each, rows_of_each}, keys, ahead);
      }
      const PanelState own(state, panel, plan_.pitch);
      std::array<float, gemm::kMaxPanel> rescale;
      softmax_update(panel, block, keys, own.stats, rescale.data());
      for (int i = 0; i < task.key_heads; ++i) {
        if (!is_loaded) load_values(task, block, i, ahead);
        value_product_.gemm_pv(scorer_.scores(panel), {i * rows_of_each, rows_of_each}, keys,
                               rescale.data(), own.sums, ahead);
      }
      is_loaded = true;
    });
  }

  void fold(const Task& task, std::byte* total, std::byte* state) const {
    scorer_.for_each_panel(task, [&](const PanelRows& panel) {
      const PanelState ours(total, panel, plan_.pitch);
      const PanelState theirs(state, panel, plan_.pitch);
      std::array<float, gemm::kMaxPanel> keep;
      std::array<float, gemm::kMaxPanel> take;
      softmax_->fold(ours.stats, theirs.stats, panel.width, plan_.scale.unit, keep.data(),
                     take.data());
      kernel_->combine(ours.sums, keep.data(), theirs.sums, take.data(), panel.count,
                       plan_.columns);
    });
  }

  void finish(const Task& task, std::byte* total) const {
    scorer_.for_each_panel(task, [&](const PanelRows& panel) {
      const PanelState own(total, panel, plan_.pitch);
      std::array<float, gemm::kMaxPanel> divisors;
      std::copy_n(own.stats.sum, panel.width, divisors.begin());
      StoreJob job;
      job.x = fp32_rows(results_, plan_.pitch);
      job.width = plan_.columns;
      for_each_row(
          task, plan_.scoring.group(), panel.first, panel.count,
          [&](int r, int64_t query, int64_t head) {
            job.to[r] = attention_.out.layout.row(task.page, task.first_query + query, head);
            const float largest = own.stats.largest[r] * plan_.scale.unit;
            if (attention_.sinks && divisors[r] != 0)
              divisors[r] += std::exp(attention_.sinks[head] - largest);
            if (attention_.lse.width == 0) return;
            const float lse = largest + std::log(own.stats.sum[r]);
            std::memcpy(attention_.lse.layout.row(task.page, task.first_query + query, head), &lse,
                        sizeof lse);
          });
      // A query that has seen nothing has a divisor of 0, and gets zeros.
      kernel_->unpack(own.sums, divisors.data(), panel.count, plan_.columns, results_, plan_.pitch);
      for_each_group(panel.count, [&](int row, int count) { store_(job, row, count); });
    });
  }

 private:
  void prepare() {
    const Isa isa = plan_.level.isa;
    scorer_.prepare(*kernel_, isa, true);
    own_values_.prepare(*kernel_, isa);
    value_product_.prepare(*kernel_);
    mask_.prepare(isa);
    softmax_ = &kernels_for<SoftmaxKernels>(isa);
    store_ = kernels_for<RowKernels>(isa).store({.to = attention_.out.type});
  }

  void list_rows(const RowSource& source, const Task& task, int first, int count,
                 PrefetchList& ahead) const {
    if (!source.layout.rows_are_contiguous()) return;
    const int64_t bytes = source.row_bytes();
    for_each_row(task, plan_.scoring.group(), first, count, [&](int, int64_t query, int64_t head) {
      ahead.add(source.layout.row(task.page, task.first_query + query, head), bytes);
    });
  }

  struct Seen {
    int begin;
    int end;
  };

  // The keys of a block that a row sees, the mask aside. Of a list of slots, it sees them all.
  Seen seen_by(int row, const KeyBlock& block) const {
    if (!plan_.are_in_runs) return {0, block.count};
    const auto in_block = [&](int64_t position) {
      return static_cast<int>(std::clamp<int64_t>(position - block.first, 0, block.count));
    };
    return {in_block(visible_[row].begin), in_block(visible_[row].end)};
  }

  // Rows that several panels read are worth a copy, unless they lie as well as they would in it.
  void load_keys(const KeyBlock& block, int64_t head) {
    for (const size_t segment : {0, 1}) {
      OperandRows& keys = scorer_.keys(segment);
      const bool are_values = segment == 0 && !attention_.has_own_values();
      const bool needs_stride = are_values && kernel_->tn_input == gemm::TnInput::strided;
      const bool may_stay = is_one_panel_ || (plan_.are_in_runs && keys.lie_well());
      keys.load(block, head, may_stay ? keys.best_access(may_cut_, needs_stride) : Access::decoded);
    }
  }

  // Those of the task's key head i. The value of a key that none of its rows sees may be NaN, which
  // a weight of 0 would not hide, so it is replaced.
  void load_values(const Task& task, const KeyBlock& block, int i, PrefetchList& ahead) {
    if (attention_.has_own_values()) {
      const int rows = task.rows / task.key_heads;
      if (attention_.mask != nullptr && task.key_heads > 1) mask_.find_seen(i * rows, rows);
      if (i > 0 && mask_.seen() == nullptr && own_values_.move_to(task.key_head + i)) return;
      const bool needs_stride = kernel_->tn_input == gemm::TnInput::strided;
      own_values_.load(block, task.key_head + i, own_values_.best_access(may_cut_, needs_stride),
                       mask_.seen());
    }
    value_product_.start_block(attention_.has_own_values() ? own_values_ : scorer_.keys(0),
                               block.count, is_one_panel_, ahead);
  }

  void softmax_update(const PanelRows& panel, const KeyBlock& block, int keys, SoftmaxStats stats,
                      float* rescale) {
    std::array<int32_t, gemm::kMaxPanel> begins;
    std::array<int32_t, gemm::kMaxPanel> ends;
    const bool is_cut = seen_by(panel.first, block).end < keys ||
                        seen_by(panel.first + panel.count - 1, block).begin > 0;
    for (int r = 0; is_cut && r < panel.width; ++r) {
      const Seen seen = r < panel.count ? seen_by(panel.first + r, block) : Seen{};
      begins[r] = seen.begin;
      ends[r] = seen.end;
    }
    softmax_->update(
        {.scores = scorer_.scores(panel),
         .keys = keys,
         .scale = plan_.scale,
         .bias = attention_.mask != nullptr ? mask_.terms(panel.first, panel.width) : nullptr,
         .begins = is_cut ? begins.data() : nullptr,
         .ends = is_cut ? ends.data() : nullptr,
         .stats = stats,
         .rescale = rescale},
        kernel_->operand);
  }

  const AttendPlan& plan_;
  const Attention& attention_;
  Scorer scorer_;
  OperandRows own_values_;
  ValueProduct value_product_;
  MaskBlock mask_;
  std::byte* spare_state_;
  KeyRange* visible_;  // for each row of the task
  float* results_;     // of a panel, as rows

  const gemm::Kernel* kernel_ = nullptr;
  const SoftmaxKernels* softmax_ = nullptr;
  StoreRows store_ = nullptr;
  int block_keys_ = 0;
  bool is_one_panel_ = false;
  bool may_cut_ = false;  // whether rows may be decoded in pieces
};

bool is_empty(const Attention& attention) {
  return attention.scoring.sequences.tokens == 0 || attention.scoring.heads == 0;
}

}  // namespace

size_t attention_workspace(const Attention& attention, const Context& context) {
  if (is_empty(attention)) return 0;
  Arena arena;
  const AttendPlan plan(attention, context, arena);
  return arena.size() + workers_bytes<AttendWorker>(plan);
}

void attend(const Attention& attention, const Context& context) {
  if (is_empty(attention)) return;
  Arena arena(context.workspace);
  AttendPlan plan(attention, context, arena);
  run_workers<AttendWorker>(plan, arena, context);
}

}  // namespace latentops::cpu
