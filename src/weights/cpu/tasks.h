// Runs a product's tasks on the pool.
#pragma once

#include <array>

#include "core/interrupt.h"
#include "cpu/parallel.h"
#include "cpu/shares.h"
#include "weights/cpu/multiplier.h"

namespace latentops::weights {

// Before each thread's buffers. The sums are written at every block, and a core's
// stride prefetcher runs on far past their end. If it met another thread's sums there, the two
// would keep taking those lines from each other: between Zen 5's dies that cost a third of the
// speed, even 8 KiB apart.
inline constexpr size_t kGapBytes = 32 << 10;

template <class Worker>
struct Spaced : Worker {
  template <class Plan>
  Spaced(const Plan& plan, Arena& arena) : Worker(plan, (arena.skip(kGapBytes), arena)) {}
};

// The workspace of a call that takes its tokens in waves. `bytes_from(first token)` is one wave's.
template <class Bytes>
size_t bytes_of_waves(int64_t tokens, int64_t wave_tokens, Bytes bytes_from) {
  // A last wave that is shorter may be cut differently.
  const int64_t last = tokens / wave_tokens * wave_tokens;
  return last == 0 ? bytes_from(0) : std::max(bytes_from(0), bytes_from(last));
}

// A Worker has a `multiplier` and two functions:
//
//   describe(number, task)   sets task.strip and task.tile, and whatever else it needs
//   finish(task, sums)       puts the product where it belongs
//
// Each task is described ahead of its turn, so that the one before can prefetch its weights.
template <class Worker, class Plan>
void run_tasks(const Plan& plan, cpu::Shares& shares, const Arena& arena, const Context& context) {
  const InterruptCheck interrupt;
  const auto work = [&](Worker& worker, int64_t share, int64_t /*end*/) {
    std::array<typename Worker::Task, 2> tasks;
    int64_t described = -1;
    shares.work(static_cast<int>(share), [&](int64_t number, bool is_last) {
      auto& task = tasks[number % 2];
      auto& next = tasks[1 - number % 2];
      if (number != described) worker.describe(number, task);
      described = is_last ? -1 : number + 1;
      if (is_last) {
        next.strip.count = 0;
      } else {
        worker.describe(described, next);
      }
      worker.finish(task, worker.multiplier.multiply(task.strip, next.strip, task.tile));
      worker.multiplier.check(interrupt);
    });
  };
  cpu::parallel_with<Spaced<Worker>>(plan, arena, context, shares.workers(), shares.workers(),
                                     work);
}

}  // namespace latentops::weights
