// Hands out numbered tasks. Each worker has a share of consecutive ones, so that it reads memory in
// long runs, and the same memory in every call. One that ends early helps the next few workers,
// which on a large machine are likely to be on its own socket.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <new>

#include "core/arena.h"

namespace latentops::cpu {

class Shares {
 public:
  Shares(int most_workers, Arena& arena) : shares_(arena.take<Share>(most_workers)) {}

  // Worker w's share is the tasks from start_of(w) up to start_of(w + 1).
  template <class Start>
  void deal(int workers, Start start_of) {
    workers_ = workers;
    for (int w = 0; w < workers; ++w) new (shares_ + w) Share{start_of(w), start_of(w + 1)};
  }

  int workers() const { return workers_; }

  // Calls run(task, is_last) until no task is left for this worker. Unless `is_last`, it will
  // probably get task + 1 next.
  //
  // It takes half of what is left of a share at a time. An atomic addition stalls the core, and one
  // for each task makes a decode step 2% slower on Zen 5.
  template <class Run>
  void work(int worker, Run run) {
    for (int i = 0; i < std::min(workers_, 1 + kNeighbours); ++i) {
      Share& share = shares_[(worker + i) % workers_];
      for (int64_t left = 0; (left = share.end - share.next.load(std::memory_order_relaxed)) > 0;) {
        const int64_t count = (left + 1) / 2;
        const int64_t first = share.next.fetch_add(count, std::memory_order_relaxed);
        for (int64_t task = first; task < std::min(first + count, share.end); ++task)
          run(task, task + 1 == share.end);
      }
    }
  }

 private:
  // A look at another's share costs a cache miss, so 256 workers cannot all look at each other's.
  static constexpr int kNeighbours = 7;

  struct alignas(Arena::kAlignment) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

  Share* shares_;
  int workers_ = 0;
};

}  // namespace latentops::cpu
