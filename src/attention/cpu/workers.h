// The loop over tickets and blocks, which attention and the indexer share.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <utility>

#include "attention/cpu/key_block.h"
#include "attention/cpu/schedule.h"
#include "core/interrupt.h"
#include "cpu/gemm.h"
#include "cpu/parallel.h"

namespace latentops::cpu {

// Longer than a fold takes, and much shorter than a split.
inline constexpr std::chrono::microseconds kWaitForFold{15};

// Runs tickets until none is left. Of a Worker it needs:
//   start(task)                       gets ready for a task, and returns its matrix kernel
//   block_keys()                      the keys that it then takes at a time
//   spare_state()                     room for a state: the result over some keys
//   clear(task, state)                makes it that of no keys
//   list_ahead(task, next, ahead)     lists the memory to prefetch during a block
//   add(task, block, state, ahead)    adds a block of keys
//   fold(task, total, state)          adds the keys of one state to another
//   finish(task, total)               writes the task's results
template <class Worker>
void work_on(Schedule& schedule, const Scoring& scoring, PrefetchList& ahead,
             InterruptCheck check_interrupt, Worker& worker) {
  std::array<KeyBlock, 2> blocks;
  gemm::ThreadSetup setup;
  int64_t started = -1;
  for (Ticket ticket; schedule.renew(ticket);) {
    const Task& task = ticket.task;
    const auto find = [&](KeyBlock& block, const Split& keys) {
      block.find(scoring, task.sequence, keys, worker.block_keys());
    };
    if (std::exchange(started, task.number) != task.number) setup.use(worker.start(task));
    for (int split = ticket.first_split; split < ticket.end_split; ++split) {
      std::byte* const state = split == 0 ? ticket.total->state : worker.spare_state();
      // Workers that share a task tend to take its splits in turn.
      const int next_split = split + (split + 1 < ticket.end_split ? 1 : schedule.workers());
      worker.clear(task, state);
      KeyBlock* block = blocks.data();
      KeyBlock* next = &blocks[1];
      Split rest = task.split(split);
      find(*block, rest);
      for (bool is_last = block->count == 0; !is_last; std::swap(block, next)) {
        rest.keys.begin = block->end;
        find(*next, rest);
        is_last = next->count == 0;
        if (is_last) find(*next, task.split(next_split));
        if (check_interrupt()) setup.renew();
        worker.list_ahead(task, *next, ahead);
        worker.add(task, *block, state, ahead);
      }
      // The splits before this one were given out earlier, so running threads hold them.
      if (!ticket.total->splits_folded.wait_for(split, kWaitForFold)) return;
      if (split > 0) worker.fold(task, ticket.total->state, state);
      ticket.total->splits_folded.advance();
    }
    if (ticket.end_split == task.splits()) worker.finish(task, ticket.total->state);
  }
}

// A Plan has a `scoring`, a `schedule` and few_rows(). A Worker is made of it and an arena.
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
  const int workers = plan.schedule.start(plan.few_rows());
  const InterruptCheck check_interrupt;
  parallel_with<Prefetching<Worker, Plan>>(
      plan, arena, context, workers, workers, [&](auto& own, int64_t, int64_t) {
        try {
          work_on(plan.schedule, plan.scoring, own.ahead, check_interrupt, own.worker);
        } catch (...) {  // An interrupt, or a table that has changed since its check.
          plan.schedule.abandon();
          throw;
        }
      });
}

}  // namespace latentops::cpu
