// Sequences, for kernels: the host reads no length, so each block finds its own query's keys.
#pragma once

#include <cstdint>

#include "attention/attention.h"
#include "cuda/strided.h"
#include "cuda/warp.h"

namespace latentops::cuda {

class KeysOfQueries {
 public:
  // A query numbers the keys that it sees from 0. Those of a second cache start at a multiple of
  // kLanes, so that no block of keys has rows of both.
  struct Query {
    int sequence;
    int visible;    // how many; none if its lengths are bad
    int first = 0;  // the position in the sequence of number 0
  };

  static int64_t most_visible(const Scoring& scoring) {
    return extra_start(scoring) + scoring.extra_sequences.max_length;
  }

  // With query lengths, the workspace holds where each sequence's queries end.
  static int* take_workspace(const Sequences& sequences, Arena& arena) {
    return sequences.query_lengths != nullptr ? arena.take<int>(sequences.count) : nullptr;
  }

  // It may launch a kernel, to fill `ends`.
  KeysOfQueries(const Scoring& scoring, int* ends, const Queue& queue);

  __device__ Query query(int token) const {
    if (is_listed_) return {token, extra_start_ + extra_length_};
    int sequence = token;
    int first = token;
    int end = token + 1;
    if (ends_ != nullptr) {
      sequence = sequence_of(token);
      if (sequence == count_) return {0, 0};
      first = sequence > 0 ? ends_[sequence - 1] : 0;
      end = ends_[sequence];
    }
    const int64_t length = lengths_.from_zero_below(max_length_ + 1, sequence);
    if (length < 0) return {sequence, 0};
    const KeyRange keys = visible_keys(causal_, window_, token - first, end - first, length);
    return {sequence, static_cast<int>(keys.size()), static_cast<int>(keys.begin)};
  }

  __device__ int cache_of(int number) const { return number < extra_start_ ? 0 : 1; }

  // Negative for a gap, a bad index, or a key that the query does not see.
  __device__ int64_t slot_of(const Query& query, int number) const {
    if (number >= query.visible) return Indices::kSkipped;
    if (cache_of(number) == 1) {
      const int64_t entry = int64_t{query.sequence} * extra_length_ + number - extra_start_;
      return extra_table_.below(extra_capacity_, entry);
    }
    const int position = query.first + number;
    if (position >= max_length_) return Indices::kSkipped;
    const int64_t first_entry = query.sequence * table_width_;
    if (is_listed_) return table_.below(keys_.capacity(), first_entry + position);
    const int64_t entry = keys_.page_of(position);
    const int64_t page = table_.from_zero_below(keys_.pages, first_entry + entry);
    return page < 0 ? page : (page - entry) * keys_.page_size + position;
  }

 private:
  static int64_t extra_start(const Scoring& scoring) {
    const int64_t own = scoring.sequences.most_visible();
    return scoring.caches() > 1 ? round_up(own, kLanes) : own;
  }

  __device__ int sequence_of(int token) const {
    int low = 0;
    for (int high = count_; low < high;) {
      const int middle = (low + high) / 2;
      if (ends_[middle] <= token) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }

  bool is_listed_;
  bool causal_;
  int count_;
  int max_length_;
  int extra_start_;
  int extra_length_;
  int64_t window_;
  int64_t extra_capacity_;
  int64_t table_width_;
  const int* ends_;
  CacheLayout keys_;
  Indices table_;
  Indices extra_table_;
  Indices lengths_;
};

}  // namespace latentops::cuda
