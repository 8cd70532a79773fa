#include <cmath>
#include <cstring>

#include "attention/attention.h"
#include "attention/cpu/mask.h"
#include "attention/cpu/scorer.h"
#include "attention/cpu/workers.h"
#include "latentops/numbers.h"

namespace latentops::cpu {
namespace {

// For a single panel, bf16 values are interleaved this many columns at a time, and so stay in L1.
constexpr int64_t kStripColumns = 96;

// A block's queries and sums should stay in L2. MLA's tile is meant for its own wide rows.
int64_t block_rows(const Attention& attention, int64_t queries) {
  const int64_t width = attention.scoring.depth() + attention.values.width;
  return !attention.has_own_values() || width <= 192 ? queries : queries / (width > 512 ? 4 : 2);
}

const RowSource& values_of(const Attention& attention) {
  return attention.has_own_values() ? attention.values : attention.scoring.keys[0];
}

// What all workers share. Construction only lays out the workspace.
struct AttendPlan {
  AttendPlan(const Attention& given, const Context& context, Arena& arena)
      : attention(given),
        scoring(given.scoring),
        columns(values_of(given).width),
        block_keys(static_cast<int>(context.tiles[0])),
        block(static_cast<int>(std::min(block_rows(given, context.tiles[1]),
                                        scoring.sequences.tokens * scoring.group()))),
        state_rows(Softmax::kHeaderRows + round_up(columns, kMaxLanes)),
        state_bytes(round_up(block, kMaxLanes) * state_rows * sizeof(float)),
        footprint({scoring.keys.data(), &scoring.keys[1], &given.values}),
        schedule(scoring, block, kMaxPanel, scoring.depth() + columns, state_bytes, context.threads,
                 arena) {}

  bool may_round_to_bf16() const { return scoring.queries[0].type == DType::bf16; }

  const Attention& attention;
  const Scoring& scoring;
  int64_t columns;
  int block_keys;
  int block;
  int64_t state_rows;
  size_t state_bytes;
  Footprint footprint;
  Schedule schedule;
};

// A state is a Softmax for each panel of the task.
class AttendWorker {
 public:
  AttendWorker(const AttendPlan& plan, Arena& arena)
      : plan_(plan),
        attention_(plan.attention),
        scorer_(plan.scoring, plan.block, plan.block_keys, arena),
        own_values_(attention_.values, plan.block_keys, arena),
        mask_(attention_.mask, plan.block, arena),
        pitch_(decoded_pitch(plan.columns)),
        spare_state_(arena.take(static_cast<int64_t>(plan.state_bytes))),
        visible_(arena.take<int64_t>(plan.block)),
        scratch_(arena.take<float>(std::max(plan.block_keys / 2, kMaxPanel) * pitch_)) {}

  void prepare(const TileKernels& kernels) {
    kernels_ = &kernels;
    scorer_.prepare(kernels, true);
    own_values_.prepare(kernels);
    mask_.prepare(kernels);
    store_ = kernels_for<RowKernels>().store({.to = attention_.out.type});
  }

  std::byte* spare_state() const { return spare_state_; }

  // After a task's last block come its results, and the queries of the task that this worker is
  // likely to get next. With few keys, those are most of the traffic. A lone block is cached
  // anyway.
  void list_ahead(const Task& task, const KeyBlock& next, PrefetchList& ahead) const {
    plan_.footprint.list(next, task.key_head, ahead);
    const int64_t all_rows = task.queries * plan_.scoring.group();
    if (next.count > 0 || all_rows <= plan_.block) return;
    list_rows(attention_.out, task, 0, task.rows, ahead);
    const int first = task.rows * plan_.schedule.workers();
    const auto count = std::clamp<int64_t>(all_rows - task.first_row - first, 0, task.rows);
    list_rows(plan_.scoring.queries[0], task, first, static_cast<int>(count), ahead);
  }

  void start(const Task& task) {
    scorer_.pack_queries(task);
    for_each_row(task, plan_.scoring.group(), 0, task.rows, [&](int r, int64_t query, int64_t) {
      visible_[r] = plan_.scoring.sequences.visible(query, task.queries, task.length);
    });
  }

  void clear(const Task& task, std::byte* state) const {
    scorer_.for_each_panel(task, [&](int first, int, int width) {
      const Softmax softmax = softmax_of(state, first, width);
      std::fill_n(softmax.largest(), width, -kInfinity);
      std::fill_n(softmax.sum(), (plan_.state_rows - 1) * width, 0);
    });
  }

  void add(const Task& task, const KeyBlock& block, std::byte* state, PrefetchList& ahead) {
    const bool is_masked = attention_.mask != nullptr;
    if (is_masked && !mask_.load(task, plan_.scoring.group(), block, visible_)) return;
    const bool one_panel = task.rows <= kernels_->panel_width;
    load(block, task.key_head, one_panel);
    if (in_pairs() && !one_panel) interleave(block.count, 0, plan_.columns, pitch_);

    scorer_.for_each_panel(task, [&](int first, int rows, int width) {
      const auto keys_of = [&](int r) {
        return static_cast<int>(
            std::clamp<int64_t>(visible_[first + r] - block.first, 0, block.count));
      };
      const int count = keys_of(rows - 1);
      if (count == 0) return;
      std::array<int32_t, kMaxPanel> visible;
      std::array<float, kMaxPanel> rescale;
      const bool is_cut = keys_of(0) < count;
      for (int r = 0; is_cut && r < width; ++r) visible[r] = r < rows ? keys_of(r) : 0;
      const WeighJob job{.scores = scorer_.score(first, width, count, ahead),
                         .count = count,
                         .bias = is_masked ? mask_.terms(first, width) : nullptr,
                         .visible = is_cut ? visible.data() : nullptr,
                         .softmax = softmax_of(state, first, width),
                         .rescale = rescale.data()};
      kernels_->weigh(job);
      accumulate(job, one_panel, ahead);
    });
  }

  void fold(const Task& task, std::byte* total, std::byte* state) const {
    scorer_.for_each_panel(task, [&](int first, int, int width) {
      kernels_->fold(softmax_of(total, first, width), softmax_of(state, first, width),
                     plan_.columns);
    });
  }

  void finish(const Task& task, std::byte* total) const {
    scorer_.for_each_panel(task, [&](int first, int rows, int width) {
      const Softmax softmax = softmax_of(total, first, width);
      kernels_->normalise(softmax, plan_.columns);
      kernels_->transpose(softmax.out().data, width, plan_.columns, width, scratch_, pitch_);
      StoreJob job;
      job.x = fp32_rows(scratch_, pitch_);
      job.width = plan_.columns;
      for_each_row(
          task, plan_.scoring.group(), first, rows, [&](int r, int64_t query, int64_t head) {
            job.to[r] = attention_.out.layout.row(task.page, task.first_query + query, head);
            if (attention_.lse.width == 0) return;
            const float lse = softmax.largest()[r] + std::log(softmax.sum()[r]);
            std::memcpy(attention_.lse.layout.row(task.page, task.first_query + query, head), &lse,
                        sizeof lse);
          });
      for_each_group(rows, [&](int row, int count) { store_(job, row, count); });
    });
  }

 private:
  static_assert(kMaxPanel <= kMaxBatch);

  bool in_pairs() const { return kernels_->operand == DType::bf16; }

  OperandRows& values() { return attention_.has_own_values() ? own_values_ : scorer_.keys(0); }

  Softmax softmax_of(std::byte* state, int first_row, int width) const {
    return {{reinterpret_cast<float*>(state) + first_row * plan_.state_rows, width}};
  }

  void list_rows(const RowSource& part, const Task& task, int first, int count,
                 PrefetchList& ahead) const {
    if (!part.layout.rows_are_contiguous()) return;
    const int64_t bytes = part.row_bytes();
    for_each_row(task, plan_.scoring.group(), first, count, [&](int, int64_t query, int64_t head) {
      ahead.add(part.layout.row(task.page, task.first_query + query, head), bytes);
    });
  }

  // Copying pays if several panels read the rows. fp32 values must be evenly spaced. The value of
  // a key that no row sees may be NaN, which a weight of 0 would not hide.
  void load(const KeyBlock& block, int64_t head, bool one_panel) {
    values().load(block, head, in_pairs() && (one_panel || attention_.has_own_values()),
                  mask_.seen());
    if (attention_.has_own_values()) scorer_.keys(0).load(block, head, one_panel);
    scorer_.keys(1).load(block, head, one_panel);
  }

  void interleave(int count, int64_t first, int64_t end, int64_t pitch) {
    kernels_->interleave(values().rows(), (count + 1) / 2, first, end,
                         reinterpret_cast<std::byte*>(scratch_), pitch * kWordBytes);
  }

  void accumulate(const WeighJob& weighed, bool one_panel, PrefetchList& ahead) {
    const bool in_strips = in_pairs() && one_panel;
    const int64_t strip = in_strips ? kStripColumns : plan_.columns;
    const int64_t pitch = in_strips ? std::min(decoded_pitch(kStripColumns), pitch_) : pitch_;
    for (int64_t first = 0; first < plan_.columns; first += strip) {
      const int64_t end = std::min(first + strip, plan_.columns);
      if (in_strips) interleave(weighed.count, first, end, pitch);
      kernels_->accumulate(
          {.values = in_pairs() ? reinterpret_cast<std::byte*>(scratch_) : values().rows()[0],
           .stride = in_pairs() ? pitch * kWordBytes : values().stride(),
           .columns = round_up(end - first, kRowStep),
           .depth = in_pairs() ? (weighed.count + 1) / 2 : weighed.count,
           .weights = weighed.scores,
           .rescale = weighed.rescale,
           .out = weighed.softmax.out().from_row(first)},
          ahead);
    }
  }

  const AttendPlan& plan_;
  const Attention& attention_;
  const TileKernels* kernels_ = nullptr;
  StoreRows store_ = nullptr;
  Scorer scorer_;
  OperandRows own_values_;
  MaskBlock mask_;
  int64_t pitch_;
  std::byte* spare_state_;
  int64_t* visible_;  // for each row of the task, how many of the first keys it sees
  float* scratch_;    // interleaved values, or a panel's results as rows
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
