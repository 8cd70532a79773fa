#pragma once

#include <algorithm>
#include <cstdint>

#include "core/arena.h"
#include "latentops/loops.h"

namespace latentops::cpu {

// A share smaller than this is done sooner than another thread could be woken for it.
inline constexpr int64_t kBytesPerWorker = int64_t{192} * 1024;

// How many workers to use for items that each move `item_bytes` of memory.
inline int workers_for(int64_t items, int64_t item_bytes, int threads) {
  return workers_with(kBytesPerWorker / std::max<int64_t>(1, item_bytes), items, threads);
}

// A Worker is one thread's buffers, which it takes from an arena as it is made from a plan.
template <class Worker, class Plan>
size_t bytes_of(const Plan& plan) {
  Arena arena;
  const Worker worker(plan, arena);
  return arena.size();
}

// As parallel_for, with a Worker for each thread in place of its number.
template <class Worker, class Plan, class Body>
void parallel_with(const Plan& plan, const Arena& arena, const Context& context, int workers,
                   int64_t items, Body body) {
  const size_t share = workers > 1 ? bytes_of<Worker>(plan) : 0;
  parallel_for(context, workers, items, [&](int number, int64_t begin, int64_t end) {
    Arena own = arena;
    own.skip(number * share);
    Worker worker(plan, own);
    body(worker, begin, end);
  });
}

}  // namespace latentops::cpu
