#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "core/arena.h"
#include "cpu/prefetch.h"
#include "latentops/simd/store_mode.h"

namespace latentops::cpu {

// What limits a kernel. One that is bound by arithmetic needs L1 for its operands, so its
// prefetches stop at L2 on any CPU.
enum class Bound { by_arithmetic, by_memory };

// The memory that the next block of work needs. A matrix kernel prefetches a piece of four cache
// lines every few steps, so that it arrives evenly while the kernel computes. The hardware could
// not guess the next page, and a burst of prefetches would stall the arithmetic.
//
// A piece has a line from each of four streams: four ranges, the halves of two, or the quarters of
// one. A core of Sapphire Rapids draws half as much bandwidth again from four streams as from one.
class PrefetchList {
 public:
  static constexpr int64_t kPieceBytes = 4 * kLineBytes;

  // A list that stays empty.
  PrefetchList() = default;
  explicit PrefetchList(Arena& arena) : runs_(arena.take<Run>(kMaxRuns)) {}

  void clear() {
    next_ = end_ = runs_;
    run_ = {};
    room_ = kMaxBytes;
  }

  // Lists `bytes` at `first`. A `far` or `near` that is not 0 adds a range of the same size at that
  // distance. With both, a fourth lies at their sum. All of them arrive side by side.
  void add(const void* first, int64_t bytes, uintptr_t far = 0, uintptr_t near = 0) {
    if (far == 0) std::swap(far, near);
    const int log2_ranges = near != 0 ? 2 : far != 0 ? 1 : 0;
    bytes = std::min(bytes, room_ >> log2_ranges);
    if (bytes <= 0 || end_ == runs_ + kMaxRuns) return;
    room_ -= bytes << log2_ranges;
    const auto begin = reinterpret_cast<uintptr_t>(first);
    if (end_ == runs_ || last_.end != begin || last_.far != far || last_.near != near) {
      last_ = {begin & -kLineBytes, begin, near, far};
      ++end_;
    }
    last_.end += bytes;
    const uintptr_t all_bytes = (last_.end - last_.at) << log2_ranges;
    const uintptr_t stream = (all_bytes + kPieceBytes - 1) / kPieceBytes * kLineBytes;
    end_[-1] = {last_.at, last_.at + stream, near != 0 ? near : stream,
                far != 0 ? far : 2 * stream};
  }

  [[gnu::always_inline]] void ask_for_a_piece(Bound bound = Bound::by_arithmetic) {
    if (run_.at >= run_.end) {
      if (next_ == end_) return;
      run_ = *next_++;
    }
    const auto [at, end, near, far] = run_;
    if (bound == Bound::by_memory) {
      prefetch_to_best_level(at, at + near, at + far, at + far + near);
    } else {
      prefetch_to_l2(at, at + near, at + far, at + far + near);
    }
    run_.at += kLineBytes;
  }

  [[gnu::always_inline]] void ask_for_the_rest() {
    while (run_.at < run_.end || next_ != end_) ask_for_a_piece();
  }

 private:
  static constexpr int kMaxRuns = 1024;
  static constexpr int64_t kMaxBytes = 256 << 10;  // More would not stay in L2.

  // The first stream is [at, end). The others are `near`, `far`, and both together after it.
  struct Run {
    uintptr_t at;
    uintptr_t end;
    uintptr_t near;
    uintptr_t far;
  };

  Run run_{};  // the one in progress
  Run* runs_ = nullptr;
  Run* next_ = nullptr;
  Run* end_ = nullptr;
  // The last range before it was cut into streams, with 0 for a distance that it lacks. A
  // neighbouring range extends it.
  Run last_{};
  int64_t room_ = 0;
};

}  // namespace latentops::cpu
