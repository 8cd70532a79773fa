#include "cpu/ceilings.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>
#include <map>
#include <mutex>
#include <vector>

#include "core/pool.h"
#include "cpu/gemm.h"
#include "latentops/loops.h"

namespace latentops::cpu {
namespace {

// The best of some trials, as other work can only slow one. work(begin, end) returns its amount.
template <class Work>
double best_rate(int threads, int64_t items, Work work) {
  using Clock = std::chrono::steady_clock;
  double best = 0;
  for (int trial = 0; trial < 5; ++trial) {
    std::atomic<int64_t> amount = 0;
    const auto start = Clock::now();
    parallel_for({.parallel_for = run_on_own_pool}, threads, items,
                 [&](int, int64_t begin, int64_t end) { amount += work(begin, end); });
    best = std::max(best, static_cast<double>(amount) /
                              std::chrono::duration<double>(Clock::now() - start).count());
  }
  return best;
}

// Each caller's lambda has a table of its own.
template <class Measure>
double remembered(int threads, int64_t kind, Measure measure) {
  static std::mutex mutex;
  static auto& known = *new std::map<std::pair<int, int64_t>, double>;
  std::unique_lock lock(mutex);
  if (const auto found = known.find({threads, kind}); found != known.end()) return found->second;
  lock.unlock();  // A child forked during the measurement would otherwise wait for ever.
  const double rate = measure();
  lock.lock();
  return known.try_emplace({threads, kind}, rate).first->second;
}

}  // namespace

double bandwidth(int threads, double bytes) {
  constexpr int64_t kLeast = 16 << 10;
  constexpr int64_t kMost = 256 << 20;
  constexpr int64_t kMovedInATrial = 64 << 20;
  // Rounded down, since the next size may be out of a cache that the call was in.
  const int64_t half = int64_t{1} << (std::ilogb(std::clamp<double>(bytes, kLeast, kMost)) - 1);
  return remembered(threads, half, [&] {
    std::vector<char> memory(2 * half, 1);
    const int64_t repeats = std::max<int64_t>(1, kMovedInATrial / half / 2);
    return best_rate(threads, half, [&](int64_t begin, int64_t end) {
      for (int64_t i = 0; i < repeats; ++i) {
        std::memcpy(&memory[half + begin], &memory[begin], end - begin);
        asm volatile("" : : "r"(memory.data()) : "memory");
      }
      return 2 * (end - begin) * repeats;
    });
  });
}

double peak(int threads, bool in_bf16) {
  const auto of = [&](bool may_round_to_bf16) {
    const gemm::Kernel& kernel =
        gemm::choose(active_level(), {.may_round_to_bf16 = may_round_to_bf16});
    return remembered(threads, reinterpret_cast<intptr_t>(&kernel), [&] {
      return best_rate(threads, threads, [&](int64_t, int64_t) {
        gemm::ThreadSetup setup;
        setup.use(kernel);
        return kernel.peak_probe(1 << 20);
      });
    });
  };
  return std::max(of(false), of(in_bf16));
}

}  // namespace latentops::cpu
