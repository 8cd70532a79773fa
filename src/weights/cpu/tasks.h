// Runs a product's tasks on the pool.
#pragma once

#include <array>

#include "core/interrupt.h"
#include "cpu/parallel.h"
#include "cpu/shares.h"
#include "weights/cpu/multiplier.h"

namespace latentops::weights {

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
  cpu::parallel_with<Worker>(plan, arena, context, shares.workers(), shares.workers(), work);
}

}  // namespace latentops::weights
