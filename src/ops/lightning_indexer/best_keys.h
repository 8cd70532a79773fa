#pragma once

#include <cstddef>
#include <cstdint>
#include <new>
#include <span>

#include "core/arena.h"

namespace latentops::ops::lightning_indexer {

// The exact best `kept` of a stream of scores, in memory that does not grow with the stream. It
// gathers what beats the worst that is sure to be kept, and prunes when its buffer is full.
//
// The lower position wins among equal scores, and NaN loses to every number.
class alignas(Arena::kAlignment) BestKeys {
 public:
  // A score and a position as one number, which is lower for the better key.
  using Rank = uint64_t;

  static size_t bytes_for(int64_t kept);
  static void make(std::byte* memory, int64_t kept) { new (memory) BestKeys(kept); }
  static BestKeys& at(std::byte* memory) {
    return *std::launder(reinterpret_cast<BestKeys*>(memory));
  }

  // Those of at most kMaxOffer neighbouring positions.
  static constexpr int64_t kMaxOffer = 192;
  void offer(std::span<const float> scores, int64_t first_position);
  void offer(BestKeys& other);

  // Best first.
  std::span<const Rank> sorted();
  static int64_t position_of(Rank rank) { return static_cast<uint32_t>(rank); }

 private:
  explicit BestKeys(int64_t kept) : kept_(kept) {}

  static int64_t capacity_for(int64_t kept);
  Rank* ranks() { return reinterpret_cast<Rank*>(this + 1); }
  template <class RankAt>
  void gather(int64_t count, RankAt rank_at);
  void prune();

  int64_t kept_;
  int64_t count_ = 0;
  Rank bar_ = ~Rank{0};
};

}  // namespace latentops::ops::lightning_indexer
