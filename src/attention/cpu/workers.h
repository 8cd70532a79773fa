// The loop over tickets and tiles, which attention and the indexer share.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <utility>

#include "attention/cpu/key_tile.h"
#include "attention/cpu/schedule.h"
#include "core/interrupt.h"
#include "cpu/parallel.h"

namespace latentops::cpu {

// Longer than a fold takes, and much shorter than a part.
inline constexpr std::chrono::microseconds kWaitForFold{15};

// Runs tickets until none is left. Of a Worker it needs:
//   start(task), clear(task, state), add(task, tile, state, ahead), fold(task, total, state),
//   finish(task, total), list_ahead(task, next tile, ahead), and spare_state().
template <class Worker>
void work_on(Schedule& schedule, const Scoring& scoring, int tile_keys, PrefetchList& ahead,
             InterruptCheck check_interrupt, Worker& worker) {
  std::array<KeyTile, 2> tiles;
  int64_t started = -1;
  for (Ticket ticket; schedule.renew(ticket);) {
    const Task& task = ticket.task;
    const auto find = [&](KeyTile& tile, int64_t begin, int part) {
      tile.find(scoring.sequences, task.sequence, scoring.keys[0].layout, begin,
                task.start_of(part + 1), tile_keys);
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
        check_interrupt();
        worker.list_ahead(task, *next, ahead);
        worker.add(task, *tile, state, ahead);
      }
      // The parts before this one were given out earlier, so running threads hold them.
      if (!ticket.total->parts_folded.wait_for(part, kWaitForFold)) return;
      if (part > 0) worker.fold(task, ticket.total->state, state);
      ticket.total->parts_folded.advance();
    }
    if (ticket.end_part == task.parts) worker.finish(task, ticket.total->state);
  }
}

// A Plan has a `scoring`, `tile_keys` and a `schedule`, and a Worker is made of it and an arena.
template <class Worker, class Plan>
struct Prefetching {
  Prefetching(const Plan& plan, Arena& arena) : ahead(arena), worker(plan, arena) {}

  PrefetchList ahead;
  Worker worker;
};

template <class Worker, class Plan>
size_t workers_bytes(const Plan& plan) {
  return plan.schedule.most_workers() * bytes_of<Prefetching<Worker, Plan>>(plan);
}

template <class Worker, class Plan>
void run_workers(Plan& plan, const Arena& arena, const Context& context) {
  const int workers = plan.schedule.start();
  const TileKernels& kernels = tile_kernels(plan.may_round_to_bf16());
  const InterruptCheck check_interrupt;
  parallel_with<Prefetching<Worker, Plan>>(
      plan, arena, context, workers, workers, [&](auto& own, int64_t, int64_t) {
        own.worker.prepare(kernels);
        try {
          work_on(plan.schedule, plan.scoring, plan.tile_keys, own.ahead, check_interrupt,
                  own.worker);
        } catch (...) {  // An interrupt, or a table that has changed since its check.
          plan.schedule.abandon();
          throw;
        }
      });
}

}  // namespace latentops::cpu
