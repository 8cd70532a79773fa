#include "grid.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>

#include "fibre.h"

namespace emulator {
namespace {

constexpr std::byte kPoison{0xff};  // NaN in every float type, and -1 as an index

enum class State { ready, in_warp_call, at_barrier, done };

struct Thread {
  Fibre fibre;
  State state = State::done;
  Site site;
  unsigned mask = 0;
  void* own = nullptr;
  void (*combine)(const Owns&) = nullptr;
  uint3 place{};
  std::deque<std::vector<Copy>> copies;
};

uint3 place_of(size_t number, dim3 size) {
  return {static_cast<unsigned>(number % size.x), static_cast<unsigned>(number / size.x % size.y),
          static_cast<unsigned>(number / size.x / size.y)};
}

bool is_same(Site a, Site b) {
  return a.line() == b.line() && a.column() == b.column() &&
         (a.file_name() == b.file_name() || std::strcmp(a.file_name(), b.file_name()) == 0);
}

// NOLINTNEXTLINE(bugprone-random-generator-seed): each launch seeds it, so that a fault repeats.
class Scheduler {
 public:
  Thread& thread() { return threads_[current_]; }
  int lane() const { return static_cast<int>(current_ % kLanes); }
  std::span<std::byte> shared_memory() { return shared_; }

  void run(const cudaLaunchConfig_t& config, const std::function<void()>& kernel) {
    gridDim = config.gridDim;
    blockDim = config.blockDim;
    count_ = volume(blockDim);
    for (size_t t = 0; t < count_; ++t) threads_[t].place = place_of(t, blockDim);
    random_.seed(static_cast<unsigned>(volume(gridDim) + count_));
    for (const size_t block : shuffled(volume(gridDim))) {
      blockIdx = place_of(block, gridDim);
      // Of exactly that size, so that ASan sees an access past its end.
      shared_ = std::vector(config.dynamicSmemBytes, kPoison);
      run_block(kernel);
    }
  }

  void wait(State state, Site site) {
    thread().state = state;
    thread().site = site;
    thread().fibre.suspend();
  }

 private:
  std::vector<size_t> shuffled(size_t count) {
    std::vector<size_t> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, random_);
    return order;
  }

  Thread& select(size_t number) {
    current_ = number;
    threadIdx = thread().place;
    return thread();
  }

  void run_block(const std::function<void()>& kernel) {
    for (size_t t = 0; t < count_; ++t) {
      threads_[t].fibre.start(kernel);
      threads_[t].state = State::ready;
      threads_[t].copies.resize(1);
      threads_[t].copies[0].clear();
    }
    do {
      for (const size_t warp : shuffled((count_ + kLanes - 1) / kLanes)) run_warp(warp * kLanes);
    } while (pass_barrier());
  }

  void run_warp(size_t first) {
    const size_t lanes = std::min<size_t>(kLanes, count_ - first);
    for (bool has_moved = true; has_moved;) {
      const size_t key = random_();
      for (size_t turn = 0; turn < kLanes; ++turn) {
        const size_t l = (turn * (key / kLanes | 1) + key) % kLanes;
        if (l >= lanes) continue;
        if (Thread& each = select(first + l); each.state == State::ready) {
          each.fibre.resume();
          if (each.fibre.is_done()) each.state = State::done;
        }
      }
      has_moved = false;
      for (size_t l = 0; l < lanes; ++l) has_moved |= complete_call(first, threads_[first + l]);
    }
    for (size_t l = 0; l < lanes; ++l) {
      if (const Thread& each = select(first + l); each.state == State::in_warp_call)
        fail("a lane in the mask of a warp call has exited or diverged", each.site);
    }
  }

  // Does nothing unless all the lanes that `caller` names have made the same call.
  bool complete_call(size_t first, const Thread& caller) {
    if (caller.state != State::in_warp_call) return false;
    Owns owns{};
    for (size_t l = 0; l < kLanes; ++l) {
      if ((caller.mask >> l & 1) == 0) continue;
      if (first + l >= count_) return false;
      const Thread& other = threads_[first + l];
      if (other.state != caller.state || other.mask != caller.mask) return false;
      if (other.combine != caller.combine || !is_same(other.site, caller.site)) return false;
      owns[l] = other.own;
    }
    caller.combine(owns);
    for (size_t l = 0; l < kLanes; ++l) {
      if (owns[l] != nullptr) threads_[first + l].state = State::ready;
    }
    return true;
  }

  // False once every thread is done.
  bool pass_barrier() {
    const auto end = threads_.begin() + static_cast<std::ptrdiff_t>(count_);
    const auto waiting =
        std::ranges::find(threads_.begin(), end, State::at_barrier, &Thread::state);
    if (waiting == end) return false;
    for (size_t t = 0; t < count_; ++t) {
      Thread& each = select(t);
      if (each.state != State::at_barrier || !is_same(each.site, waiting->site))
        fail("this thread never reaches the barrier", waiting->site);
      each.state = State::ready;
    }
    return true;
  }

  std::vector<Thread> threads_ = std::vector<Thread>(1024);
  size_t count_ = 0;
  size_t current_ = 0;
  std::vector<std::byte> shared_;
  std::mt19937 random_;
};

Scheduler* running = nullptr;

}  // namespace

void run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& kernel) {
  if (running == nullptr) running = new Scheduler;
  running->run(config, kernel);
}

void fail(std::string_view problem, Site site) {
  std::fprintf(stderr, "%s:%u: block (%u, %u, %u), thread (%u, %u, %u): %.*s\n", site.file_name(),
               site.line(), blockIdx.x, blockIdx.y, blockIdx.z, threadIdx.x, threadIdx.y,
               threadIdx.z, static_cast<int>(problem.size()), problem.data());
  std::abort();
}

int lane() { return running->lane(); }

std::span<std::byte> shared_memory() { return running->shared_memory(); }

void barrier(Site site) { running->wait(State::at_barrier, site); }

void meet(unsigned mask, void* own, void (*combine)(const Owns&), Site site) {
  if ((mask >> lane() & 1) == 0) fail("a warp call's mask lacks the calling lane", site);
  Thread& thread = running->thread();
  thread.mask = mask;
  thread.own = own;
  thread.combine = combine;
  running->wait(State::in_warp_call, site);
}

uint64_t shuffle(unsigned mask, uint64_t bits, int source, Site site) {
  if ((mask >> source & 1) == 0) fail("a shuffle reads a lane outside its mask", site);
  struct Own {
    uint64_t given;
    int source;
    uint64_t got;
  } own{bits, source, 0};
  const auto combine = [](const Owns& owns) {
    for (void* each : owns) {
      if (auto* lane = static_cast<Own*>(each))
        lane->got = static_cast<Own*>(owns[lane->source])->given;
    }
  };
  meet(mask, &own, combine, site);
  return own.got;
}

unsigned ballot(unsigned mask, bool vote, Site site) {
  unsigned own = vote ? 1U << lane() : 0;
  const auto combine = [](const Owns& owns) {
    unsigned votes = 0;
    for (void* each : owns) votes |= each != nullptr ? *static_cast<unsigned*>(each) : 0;
    for (void* each : owns) {
      if (each != nullptr) *static_cast<unsigned*>(each) = votes;
    }
  };
  meet(mask, &own, combine, site);
  return own;
}

std::deque<std::vector<Copy>>& pending_copies() { return running->thread().copies; }

}  // namespace emulator
