#pragma once

#include <cstdint>

#include "core/arena.h"
#include "cpu/simd/store_mode.h"

namespace latentops::cpu {

// The memory that the next block of work needs. The micro-kernels ask for a piece every few steps,
// so that it arrives evenly while they compute, wherever its pages lie.
class PrefetchList {
 public:
  explicit PrefetchList(Arena& arena) : pieces_(arena.take<uintptr_t>(kMaxPieces)) {}

  void clear() {
    next_ = end_ = pieces_;
    covered_ = 0;
  }

  void add(const void* first, int64_t bytes) {
    const auto begin = reinterpret_cast<uintptr_t>(first);
    uintptr_t at = covered_ - begin <= kPieceBytes ? covered_ : begin & -kLineBytes;
    for (; at < begin + bytes && end_ < pieces_ + kMaxPieces; at += kPieceBytes) *end_++ = at;
    covered_ = at;
  }

  [[gnu::always_inline]] void ask_for_a_piece() {
    if (next_ == end_) return;
    const uintptr_t piece = *next_++;
#pragma GCC unroll 4
    for (uintptr_t line = 0; line < kPieceBytes; line += kLineBytes) {
      __builtin_prefetch(reinterpret_cast<const void*>(piece + line), /*rw=*/0, /*locality=*/2);
    }
  }

 private:
  static constexpr uintptr_t kPieceBytes = 256;
  static constexpr int kMaxPieces = 1024;  // More would not stay in L2.

  uintptr_t* pieces_;
  uintptr_t* next_ = nullptr;
  uintptr_t* end_ = nullptr;
  uintptr_t covered_ = 0;  // the end of the last piece
};

}  // namespace latentops::cpu
