#include "attention/cpu/schedule.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <memory>

#include "cpu/gemm.h"
#include "latentops/numbers.h"

namespace latentops::cpu {
namespace {

// A fold costs as much as a few keys, so no split is shorter than this.
constexpr int64_t kSplitKeys = 384;
constexpr int64_t kMaxSplits = 128;
// Splits are multiples of this long, so that a tile of AMX's tends to lie in one page.
constexpr int64_t kSplitStep = 16;
// Fewer multiplications are done sooner than another thread could be woken for them.
constexpr double kCostPerWorker = 2e6;

// A power of two, as that is shared evenly by most counts of threads. Many rows can also be
// shared among threads by slicing, so they take half as many splits.
int splits_for(int64_t keys, int64_t rows) {
  const bool longer = rows > int64_t{2} * gemm::kMaxPanel && keys > 8 * kSplitKeys;
  const int64_t most = std::clamp<int64_t>(keys / kSplitKeys / (longer ? 2 : 1), 1, kMaxSplits);
  return static_cast<int>(std::bit_floor(static_cast<uint64_t>(most)));
}

// The second cache takes no split unless it has keys.
int extra_splits_for(int64_t keys, int64_t rows) { return keys > 0 ? splits_for(keys, rows) : 0; }

// The softmax works on whole vectors of rows, so a few rows are costed as a full vector.
double work_of(int64_t rows, double keys) {
  return static_cast<double>(round_up(rows, gemm::kMaxLanes)) * (keys + 1);
}

// Where a key's heads are neighbours in memory, a task should read them all. Where each head has a
// range of its own, two fill more of the softmax's lanes than one does. More than two would read
// from so many places at once that the prefetchers fall behind.
int most_key_heads_of(const RowSource& keys) {
  return std::abs(keys.layout.head_stride) < std::abs(keys.layout.row_stride) ? gemm::kMaxPanel : 2;
}

}  // namespace

Split Task::split(int index) const {
  if (index >= splits()) return {};
  const int cache = index < splits_in[0] ? 0 : 1;
  const KeyRange all = keys[cache];
  const int64_t size = round_up(ceil_div(all.size(), splits_in[cache]), kSplitStep);
  const int64_t begin = std::min(all.end, all.begin + (index - cache * splits_in[0]) * size);
  return {cache, {begin, std::min(all.end, begin + size)}};
}

Schedule::Schedule(const Scoring& scoring, int query_block, int least_slice, int64_t row_cost,
                   size_t state_bytes, int threads, Arena& arena)
    : scoring_(scoring),
      query_block_(query_block),
      least_slice_(least_slice),
      slice_(query_block),
      most_key_heads_(most_key_heads_of(scoring.keys[0])),
      row_cost_(row_cost),
      state_bytes_(state_bytes),
      most_workers_(
          workers_for(work_of(scoring.group(), static_cast<double>(scoring.most_visible())) *
                          static_cast<double>(scoring.sequences.tokens * scoring.key_heads),
                      threads)),
      totals_(arena.take<Total>(most_workers_)),
      states_(arena.take(most_workers_ * static_cast<int64_t>(state_bytes))) {}

int Schedule::workers_for(double rows_by_keys, int most) const {
  return static_cast<int>(
      std::clamp<double>(rows_by_keys * static_cast<double>(row_cost_) / kCostPerWorker, 1, most));
}

int Schedule::key_heads_in_a_task(int64_t rows) const {
  if (rows == 0 || rows > few_rows_) return 1;
  const int64_t most = std::min<int64_t>(most_key_heads_, gemm::kMaxPanel / rows);
  return static_cast<int>(ceil_div(scoring_.key_heads, ceil_div(scoring_.key_heads, most)));
}

int64_t Schedule::extra_length_of(int64_t sequence) const {
  return scoring_.caches() > 1 ? scoring_.extra_sequences.length_of(sequence) : 0;
}

// Near enough: a causal query block may have fewer splits than its sequence.
int64_t Schedule::count_tickets() const {
  const Sequences& sequences = scoring_.sequences;
  int64_t tickets = 0;
  for (int64_t b = 0; b < sequences.count && tickets < int64_t{2} * workers_; ++b) {
    const int64_t rows = sequences.queries_of(b) * scoring_.group();
    const int splits = splits_for(sequences.visible(0, 1, sequences.length_of(b)).size(), rows) +
                       extra_splits_for(extra_length_of(b), rows);
    tickets +=
        ceil_div(rows, slice_) * ceil_div(scoring_.key_heads, key_heads_in_a_task(rows)) * splits;
  }
  return tickets;
}

int Schedule::start(int few_rows) {
  few_rows_ = few_rows;
  const Sequences& sequences = scoring_.sequences;
  for (int64_t b = 0; b < sequences.count; ++b) {
    const int64_t queries = sequences.queries_of(b);
    const int64_t length = sequences.length_of(b);
    const int64_t fewest = sequences.visible(0, queries, length).size();
    const int64_t most = sequences.visible(queries - 1, queries, length).size();
    const auto mean_keys = static_cast<double>(fewest + most + 2 * extra_length_of(b)) / 2;
    work_left_ +=
        work_of(queries * scoring_.group(), mean_keys) * static_cast<double>(scoring_.key_heads);
  }
  workers_ = workers_for(work_left_, most_workers_);
  // Each slice decodes the keys anew, so slice only to give every worker a few tickets.
  while (workers_ > 1 && slice_ > least_slice_ && count_tickets() < int64_t{2} * workers_) {
    slice_ = static_cast<int>(std::bit_ceil(static_cast<unsigned>(slice_)) / 2);
  }
  while (workers_ > 1 && most_key_heads_ > 1 && count_tickets() < int64_t{2} * workers_)
    most_key_heads_ /= 2;
  workers_ = static_cast<int>(std::clamp<int64_t>(count_tickets(), 1, workers_));
  for (int i = 0; i < workers_; ++i)
    std::construct_at(totals_ + i)->state = states_ + i * state_bytes_;
  open_.task.sequence = -1;
  return workers_;
}

bool Schedule::open_next_task() {
  const Sequences& sequences = scoring_.sequences;
  const int64_t group = scoring_.group();
  Task& task = open_.task;
  if (task.sequence == sequences.count) return false;
  task.first_row += task.rows;
  if (task.first_row >= task.queries * group) task.first_row = 0, task.key_head += task.key_heads;
  while (task.queries == 0 || task.key_head == scoring_.key_heads) {
    if (++task.sequence == sequences.count) return false;
    const bool is_packed = sequences.order != KeyOrder::dense;
    task.page = is_packed ? 0 : task.sequence;
    task.first_query += is_packed ? task.queries : 0;
    task.queries = sequences.queries_of(task.sequence);
    task.length = sequences.length_of(task.sequence);
    task.key_head = 0;
  }
  ++task.number;
  const int64_t block_begin = task.first_row / query_block_ * query_block_;
  const int64_t block_end = std::min(task.queries * group, block_begin + query_block_);
  task.key_heads = static_cast<int>(std::min<int64_t>(key_heads_in_a_task(task.queries * group),
                                                      scoring_.key_heads - task.key_head));
  task.rows =
      task.key_heads * static_cast<int>(std::min<int64_t>(slice_, block_end - task.first_row));
  task.keys[0] = {sequences.visible(block_begin / group, task.queries, task.length).begin,
                  sequences.visible((block_end - 1) / group, task.queries, task.length).end};
  task.keys[1] = {0, extra_length_of(task.sequence)};
  task.splits_in = {splits_for(task.keys[0].size(), task.queries * group),
                    extra_splits_for(task.keys[1].size(), task.queries * group)};
  return true;
}

bool Schedule::renew(Ticket& ticket) {
  const std::scoped_lock lock(mutex_);
  if (is_abandoned_) return false;
  if (ticket.total != nullptr && ticket.end_split == ticket.task.splits())
    ticket.total->in_use = false;
  if (open_.end_split < open_.task.splits()) {
    open_.first_split = open_.end_split++;
  } else if (open_next_task()) {
    // Every other total in use has a ticket that another worker holds, so one is free.
    open_.total = std::ranges::find(totals_, totals_ + workers_, false, &Total::in_use);
    open_.total->in_use = true;
    open_.total->splits_folded.reset();
    const Task& task = open_.task;
    const auto keys = static_cast<double>(task.keys[0].size() + task.keys[1].size());
    const double work = task.key_heads * work_of(task.rows / task.key_heads, keys);
    work_left_ = std::max(0.0, work_left_ - work);
    open_.first_split = 0;
    open_.end_split = work_left_ >= work * (workers_ - 1) ? open_.task.splits() : 1;
  } else {
    return false;
  }
  ticket = open_;
  return true;
}

void Schedule::abandon() {
  const std::scoped_lock lock(mutex_);
  is_abandoned_ = true;
  for (int i = 0; i < workers_; ++i) totals_[i].splits_folded.abandon();
}

}  // namespace latentops::cpu
