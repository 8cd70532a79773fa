#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "core/arena.h"
#include "cpu/prefetch.h"
#include "cpu/simd/store_mode.h"

namespace latentops::cpu {

// What limits a kernel. One that is bound by arithmetic needs L1 for its operands, so its
// prefetches stop at L2 on any CPU.
enum class Bound { by_arithmetic, by_memory };

// The memory that the next block of work needs. A matrix kernel prefetches a piece of four cache
// lines every few steps, so that it arrives evenly while the kernel computes. The hardware could
// not guess the next page, and a burst of prefetches would stall the arithmetic.
//
// A piece has one line from each of four ranges, or from each quarter of one. A core of Sapphire
// Rapids draws half as much bandwidth again from four streams of addresses as from one.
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

  // Lists a range, and with it up to three more of its size, which arrive side by side: those at
  // each distance that is not 0, and at their sum.
  void add(const void* first, int64_t bytes, uintptr_t far = 0, uintptr_t near = 0) {
    if (far == 0) std::swap(far, near);
    const int ranges = near != 0 ? 4 : far != 0 ? 2 : 1;
    bytes = std::min(bytes, room_ / ranges);
    if (bytes <= 0 || end_ == runs_ + kMaxRuns) return;
    room_ -= bytes * ranges;
    const auto begin = reinterpret_cast<uintptr_t>(first);
    if (end_ == runs_ || last_.end != begin || last_.far != far || last_.near != near) {
      last_ = {begin & -kLineBytes, begin, near, far};
      ++end_;
    }
    last_.end += bytes;
    const uintptr_t all_bytes = (last_.end - last_.at) * ranges;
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
      prefetch_near(at, at + near, at + far, at + far + near);
    } else {
      prefetch_to_l2(at, at + near, at + far, at + far + near);
    }
    run_.at += kLineBytes;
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
  Run last_{};  // the last range as it was listed, which a neighbouring one extends
  int64_t room_ = 0;
};

}  // namespace latentops::cpu
