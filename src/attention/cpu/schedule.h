// How attention is shared among threads, such that its bits do not depend on them.
//
// A sequence's queries come in query blocks, whose keys are cut into splits by the sequence's sizes
// alone. A task is a query block, or a slice of one if threads outnumber them. Each split is
// computed from nothing, and then folded into the task's total, in order. While there is plenty of
// work a thread takes a whole task; the last ones are shared split by split.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <mutex>

#include "attention/attention.h"
#include "core/arena.h"
#include "core/progress.h"

namespace latentops::cpu {

// Some keys of one cache.
struct Split {
  int cache = 0;
  KeyRange keys{};
};

// A row is one head of one query. Row i of a sequence and key head is head i % group of that key
// head's group, for query i / group. A task has some rows of one key head, or all rows of several.
struct Task {
  int64_t number = -1;
  int64_t sequence = 0;
  int64_t queries = 0;  // of the sequence
  int64_t length = 0;
  int64_t page = 0;  // where its first query lies
  int64_t first_query = 0;
  int64_t key_head = 0;  // its first
  int key_heads = 1;
  int64_t first_row = 0;
  int rows = 0;
  std::array<KeyRange, kMaxCaches> keys{};  // that any row of its query block sees, in each cache
  std::array<int, kMaxCaches> splits_in{};

  int splits() const { return splits_in[0] + splits_in[1]; }
  // One past the last has no keys.
  Split split(int index) const;
};

// Calls visit(r, query, head) for rows [first, first + count) of a task, with r counting from 0.
template <class Visit>
void for_each_row(const Task& task, int64_t group, int first, int count, Visit visit) {
  int64_t key_head = task.key_head + (task.first_row + first) / group / task.queries;
  int64_t query = (task.first_row + first) / group % task.queries;
  int64_t member = (task.first_row + first) % group;
  for (int r = 0; r < count; ++r) {
    visit(r, query, key_head * group + member);
    if (++member == group) member = 0, ++query;
    if (query == task.queries) query = 0, ++key_head;
  }
}

// A task's total, while the task is in progress.
struct alignas(Arena::kAlignment) Total {
  std::byte* state = nullptr;
  Progress splits_folded;
  bool in_use = false;
};

struct Ticket {
  Task task;
  int first_split = 0;
  int end_split = 0;
  Total* total = nullptr;
};

class Schedule {
 public:
  // A query block has at most `query_block` rows, and may be halved down to `least_slice`.
  // `row_cost` is the multiplications for one row and one key. Construction reads no tensor, and
  // lays out the workspace for the most workers.
  Schedule(const Scoring& scoring, int query_block, int least_slice, int64_t row_cost,
           size_t state_bytes, int threads, Arena& arena);

  int most_workers() const { return most_workers_; }

  // Returns how many workers the lengths are worth. If a sequence has at most `few_rows` for each
  // key head, its tasks take several key heads. That fills the lanes of the softmax, and reads keys
  // whose heads are neighbours in order.
  int start(int few_rows);
  int workers() const { return workers_; }

  // Hands back a ticket that is done, if any, and gets the next. False if there is none.
  bool renew(Ticket& ticket);
  // For a worker that cannot finish its ticket: no more are given out, and no worker waits for it.
  void abandon();

 private:
  int workers_for(double rows_by_keys, int most) const;
  int key_heads_in_a_task(int64_t rows) const;
  int64_t count_tickets() const;
  int64_t extra_length_of(int64_t sequence) const;
  bool open_next_task();

  const Scoring& scoring_;
  int query_block_;
  int least_slice_;
  int slice_;
  int few_rows_ = 0;
  int most_key_heads_;  // in a task
  int64_t row_cost_;
  size_t state_bytes_;
  int most_workers_;
  int workers_ = 1;
  Total* totals_;
  std::byte* states_;

  std::mutex mutex_;
  bool is_abandoned_ = false;
  Ticket open_;           // the last that was given out
  double work_left_ = 0;  // rows times keys, in the tasks that follow it
};

}  // namespace latentops::cpu
