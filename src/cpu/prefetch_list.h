#pragma once

#include <algorithm>
#include <cstdint>

#include "core/arena.h"
#include "cpu/simd/store_mode.h"

namespace latentops::cpu {

// The memory that the next block of work needs. A matrix kernel prefetches a piece of four cache
// lines every few steps, so that it arrives evenly while the kernel computes. The hardware could
// not guess the next page, and a burst of prefetches would stall the arithmetic.
//
// A piece has one line from each quarter of a range. A core of Sapphire Rapids draws half as much
// bandwidth again from four streams of addresses as from one.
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

  void add(const void* first, int64_t bytes) { add(first, bytes, 0); }

  // Two ranges that arrive side by side, each in two streams.
  void add_pair(const void* first, const void* second, int64_t bytes) {
    add(first, bytes, reinterpret_cast<uintptr_t>(second) - reinterpret_cast<uintptr_t>(first));
    room_ -= bytes;
  }

  // Only as far as L2.
  [[gnu::always_inline]] void ask_for_a_piece() {
    if (run_.at >= run_.end) {
      if (next_ == end_) return;
      run_ = *next_++;
    }
    prefetch(run_.at);
    prefetch(run_.at + run_.near);
    prefetch(run_.at + run_.far);
    prefetch(run_.at + run_.far + run_.near);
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

  // `twin` is the distance to the second range of a pair, or 0.
  struct Range {
    uintptr_t begin;
    uintptr_t end;
    uintptr_t twin;
  };

  [[gnu::always_inline]] static void prefetch(uintptr_t at) {
    __builtin_prefetch(reinterpret_cast<const void*>(at), /*rw=*/0, /*locality=*/2);
  }

  void add(const void* first, int64_t bytes, uintptr_t twin) {
    bytes = std::min(bytes, room_);
    if (bytes <= 0 || end_ == runs_ + kMaxRuns) return;
    room_ -= bytes;
    const auto begin = reinterpret_cast<uintptr_t>(first);
    if (end_ == runs_ || last_.end != begin || last_.twin != twin) {
      last_ = {begin & -kLineBytes, begin, twin};
      ++end_;
    }
    last_.end += bytes;
    const uintptr_t all_bytes = (last_.end - last_.begin) * (twin == 0 ? 1 : 2);
    const uintptr_t stream = (all_bytes + kPieceBytes - 1) / kPieceBytes * kLineBytes;
    end_[-1] = {last_.begin, last_.begin + stream, stream, twin == 0 ? 2 * stream : twin};
  }

  Run run_{};  // the one in progress
  Run* runs_ = nullptr;
  Run* next_ = nullptr;
  Run* end_ = nullptr;
  Range last_{};  // that of the last run, which a neighbouring range extends
  int64_t room_ = 0;
};

}  // namespace latentops::cpu
