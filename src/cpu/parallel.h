#pragma once

#include <algorithm>
#include <cfenv>
#include <cstdint>

#include "core/arena.h"
#include "latentops/runtime.h"

namespace latentops::cpu {

// The library's own pool, as a ParallelFor.
void run_on_own_pool(void* unused, int workers, void (*work)(void* job, int worker), void* job);

// A share smaller than this is done sooner than another thread could be woken for it.
inline constexpr int64_t kBytesPerWorker = int64_t{192} * 1024;

// How many workers to use for items that each move `item_bytes` of memory.
inline int workers_for(int64_t items, int64_t item_bytes, int threads) {
  const int64_t share = std::max<int64_t>(1, kBytesPerWorker / std::max<int64_t>(1, item_bytes));
  return static_cast<int>(std::clamp<int64_t>(items / share, 1, threads));
}

// Calls body(worker, begin, end), which must not throw, once for each worker. The shares are fixed,
// so that a thread finds in its own caches what it used in the call before.
template <class Body>
void parallel_for(const Context& context, int workers, int64_t items, Body body) {
  if (workers == 1) return body(0, int64_t{0}, items);
  const auto start = [&](int64_t worker) {
    return items / workers * worker + std::min(worker, items % workers);
  };
  // Each thread has its own flush-to-zero and rounding modes. Every share takes the caller's.
  std::fenv_t callers;
  std::fegetenv(&callers);
  auto job = [&](int worker) {
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&callers);
    body(worker, start(worker), start(worker + 1));
    std::fesetenv(&own);
  };
  const auto work = [](void* erased, int worker) {
    (*static_cast<decltype(job)*>(erased))(worker);
  };
  const ParallelFor run = context.parallel_for != nullptr ? context.parallel_for : run_on_own_pool;
  run(context.pool, workers, work, &job);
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
