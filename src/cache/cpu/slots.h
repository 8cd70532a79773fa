// The slot of each token, and an order of writing under which the last token wins.
#pragma once

#include <cstdint>

#include "cache/fused_write.h"
#include "core/arena.h"

namespace latentops::cpu {

// Threads may write tokens in any order only if no two share a slot. So a token whose slot an
// earlier one may have is held back, and those are written afterwards, in order, on one thread.
class SlotPlan {
 public:
  // The tokens are `batches` runs of `length`.
  SlotPlan(const Tensor& index, Indexing indexing, int64_t batches, int64_t length,
           const CacheLayout& layout, bool in_parallel, Arena& arena);

  // Reads the index, which must be in range.
  void fill();

  // The slots from a token on. One is negative if its token is not to be written now.
  const int64_t* from(int64_t token) const { return slots_ + token; }

  // Leaves just the tokens that were held back. False if there are none.
  bool turn_to_held_back();

 private:
  void read_index();
  void hold_back_repeats();
  void hold_back(int64_t token);

  const Tensor& index_;
  Indexing indexing_;
  int64_t tokens_;
  int64_t length_;
  const CacheLayout& layout_;
  const int64_t* slots_ = nullptr;  // the index itself for as long as that serves, or else own_
  int64_t* own_;
  int seen_bits_ = 0;  // log2 of the size of the filter below; 0 on one thread
  uint64_t* seen_ = nullptr;
  bool any_held_back_ = false;
};

}  // namespace latentops::cpu
