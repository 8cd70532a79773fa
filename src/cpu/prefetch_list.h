#pragma once

#include <algorithm>
#include <cstdint>

#include "core/arena.h"
#include "cpu/simd/store_mode.h"

namespace latentops::cpu {

// The memory that the next block of work needs. A matrix kernel prefetches a piece of four cache
// lines every few steps, so that it arrives evenly while the kernel computes. The hardware could
// not guess the next page, and a burst of prefetches would stall the arithmetic.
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

  void add(const void* first, int64_t bytes) { add(first, bytes, kPieceBytes / 2, kPieceBytes); }

  // Two ranges that arrive side by side. A core draws up to a quarter more bandwidth from two
  // streams of addresses than from one.
  void add_pair(const void* first, const void* second, int64_t bytes) {
    add(first, bytes, reinterpret_cast<uintptr_t>(second) - reinterpret_cast<uintptr_t>(first),
        kPieceBytes / 2);
    room_ -= bytes;
  }

  // Only as far as L2.
  [[gnu::always_inline]] void ask_for_a_piece() {
    if (run_.at >= run_.end) {
      if (next_ == end_) return;
      run_ = *next_++;
    }
    prefetch_two_lines(run_.at);
    prefetch_two_lines(run_.at + run_.twin);
    run_.at += run_.step;
  }

 private:
  static constexpr int kMaxRuns = 1024;
  static constexpr int64_t kMaxBytes = 256 << 10;  // More would not stay in L2.

  // A piece is two lines from `at`, and two from `twin` bytes after that.
  struct Run {
    uintptr_t at;
    uintptr_t end;
    uintptr_t twin;
    uintptr_t step;
  };

  [[gnu::always_inline]] static void prefetch_two_lines(uintptr_t at) {
    __builtin_prefetch(reinterpret_cast<const void*>(at), /*rw=*/0, /*locality=*/2);
    __builtin_prefetch(reinterpret_cast<const void*>(at + kLineBytes), /*rw=*/0, /*locality=*/2);
  }

  void add(const void* first, int64_t bytes, uintptr_t twin, uintptr_t step) {
    bytes = std::min(bytes, room_);
    if (bytes <= 0 || end_ == runs_ + kMaxRuns) return;
    room_ -= bytes;
    const auto begin = reinterpret_cast<uintptr_t>(first);
    if (end_ != runs_ && end_[-1].end == begin && end_[-1].twin == twin) {
      end_[-1].end += bytes;
    } else {
      *end_++ = {begin & -kLineBytes, begin + bytes, twin, step};
    }
  }

  Run run_{};  // the one in progress
  Run* runs_ = nullptr;
  Run* next_ = nullptr;
  Run* end_ = nullptr;
  int64_t room_ = 0;
};

}  // namespace latentops::cpu
