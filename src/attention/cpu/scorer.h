// One thread's queries and keys, their scores, and its loop over tickets and tiles.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

#include "attention/cpu/key_tile.h"
#include "attention/cpu/schedule.h"
#include "cpu/parallel.h"
#include "cpu/spin.h"

namespace latentops::cpu {

// Calls visit(r, query, head) for rows [first, first + count) of a task, with r counting from 0.
template <class Visit>
void for_each_row(const Task& task, int64_t group, int first, int count, Visit visit) {
  int64_t query = (task.first_row + first) / group;
  int64_t member = (task.first_row + first) % group;
  for (int r = 0; r < count; ++r) {
    visit(r, query, task.key_head * group + member);
    if (++member == group) member = 0, ++query;
  }
}

class Scorer {
 public:
  Scorer(const Scoring& scoring, int block, Arena& arena);

  void prepare(const TileKernels& kernels, bool applies_tile_scales);

  // Calls visit(first row, rows, width) for each panel of a task. A buffer that has n rows for each
  // panel holds that panel's from value n * (first row) on.
  template <class Visit>
  void for_each_panel(const Task& task, Visit visit) const {
    for (int first = 0; first < task.rows; first += kernels_->panel_width) {
      const int rows = std::min(kernels_->panel_width, task.rows - first);
      visit(first, rows, (rows + kernels_->lanes - 1) & -kernels_->lanes);
    }
  }

  void pack_queries(const Task& task);
  OperandRows& keys(size_t segment) { return keys_[segment]; }
  // The first `count` keys against one panel. The scores last until the next call.
  Panel score(int first_row, int width, int count, PrefetchList& ahead);

 private:
  int64_t words_of(size_t segment) const;
  Panel packed(size_t segment, int first_row, int width) const;

  const Scoring& scoring_;
  const TileKernels* kernels_ = nullptr;
  std::array<PartReader, 2> queries_;
  std::array<OperandRows, 2> keys_;
  std::array<float*, 2> packed_;
  float* unpacked_;
  float* scores_;
};

// Runs tickets until none is left. Of a Worker it needs:
//   start(task), clear(task, state), add(task, tile, state, ahead), fold(task, total, state),
//   finish(task, total), footprint(), and spare_state().
template <class Worker>
void work_on(Schedule& schedule, const Scoring& scoring, PrefetchList& ahead, Worker& worker) {
  std::array<KeyTile, 2> tiles;
  int64_t started = -1;
  for (Ticket ticket; schedule.renew(ticket);) {
    const Task& task = ticket.task;
    const auto find = [&](KeyTile& tile, int64_t begin, int part) {
      tile.find(scoring.sequences, task.sequence, scoring.keys[0].layout, begin,
                task.start_of(part + 1));
    };
    if (std::exchange(started, task.number) != task.number) worker.start(task);
    for (int part = ticket.first_part; part < ticket.end_part; ++part) {
      std::byte* const state = part == 0 ? ticket.total->state : worker.spare_state();
      // Workers that share a task tend to take its parts in turn.
      const int next_part = part + (part + 1 < ticket.end_part ? 1 : schedule.workers());
      worker.clear(task, state);
      KeyTile* tile = tiles.data();
      KeyTile* next = &tiles[1];
      find(*tile, task.start_of(part), part);
      for (bool is_last = tile->count == 0; !is_last; std::swap(tile, next)) {
        find(*next, tile->end, part);
        is_last = next->count == 0;
        if (is_last) find(*next, task.start_of(next_part), next_part);
        worker.footprint().list(*next, task.key_head, ahead);
        worker.add(task, *tile, state, ahead);
      }
      // The parts before this one were given out earlier, so running threads hold them.
      wait_until([&] { return ticket.total->parts_folded == part; });
      if (part > 0) worker.fold(task, ticket.total->state, state);
      ticket.total->parts_folded = part + 1;
    }
    if (ticket.end_part == task.parts) worker.finish(task, ticket.total->state);
  }
}

// A Plan has a `scoring` and a `schedule`, and a Worker is made of it and an arena.
template <class Worker, class Plan>
size_t worker_bytes(const Plan& plan) {
  Arena arena;
  const PrefetchList ahead(arena);
  const Worker worker(plan, arena);
  return arena.size();
}

template <class Worker, class Plan>
void run_workers(Plan& plan, const Arena& arena, const Context& context) {
  const int workers = plan.schedule.start();
  const size_t share = worker_bytes<Worker>(plan);
  const TileKernels& kernels = tile_kernels(plan.may_round_to_bf16());
  parallel_for(context, workers, workers, [&](int number, int64_t, int64_t) {
    Arena own = arena;
    own.skip(number * share);
    PrefetchList ahead(own);
    Worker worker(plan, own);
    worker.prepare(kernels);
    work_on(plan.schedule, plan.scoring, ahead, worker);
  });
}

}  // namespace latentops::cpu
