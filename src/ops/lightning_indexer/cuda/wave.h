// The indexer takes its tokens in waves: one kernel scores all their keys, and another selects.
#pragma once

#include <cstdint>

#include "attention/cuda/key_block.h"
#include "attention/cuda/keys_of_queries.h"
#include "ops/lightning_indexer/order.h"

namespace latentops::cuda {

// The order of a key whose page is bad. It comes after NaN's, and is never returned.
inline constexpr uint32_t kAbsent = ~0U;

// A key's order and its position as one number, which is lower for the better key.
using Rank = uint64_t;

// More than this many are sorted in the workspace.
inline constexpr int kMostSharedRanks = 4096;

struct Wave {
  KeysOfQueries keys_of;
  Operands operands;
  Rows weights;
  int first_token;
  int tokens;
  int blocks_of_token;  // that score its keys

  int64_t order_pitch;
  uint32_t* orders;  // [tokens, order_pitch]
  int rank_pitch;    // a power of two
  Rank* ranks;       // [tokens, rank_pitch], unless they fit in shared memory

  int top_k;
  bool returns_slots;
  int32_t* out;
  int64_t out_pitch;

  __device__ float weight(int64_t token, int head) const {
    return weights.value(weights.layout.row(0, token, 0), head);
  }

  __device__ void set_score(int64_t token, int position, int64_t slot, float score) const {
    orders[(token - first_token) * order_pitch + position] =
        slot < 0 ? kAbsent : min(ops::lightning_indexer::order_of(score), kAbsent - 1);
  }
};

void score_keys(const Wave& wave, const Queue& queue);
void select_keys(const Wave& wave, const Queue& queue);

}  // namespace latentops::cuda
