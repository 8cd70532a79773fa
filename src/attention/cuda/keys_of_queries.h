// Sequences, for kernels: the host reads no length, so each block finds its own query's keys.
#pragma once

#include <cstdint>

#include "attention/sequences.h"
#include "cuda/strided.h"

namespace latentops::cuda {

class KeysOfQueries {
 public:
  struct Query {
    int sequence;
    int visible;  // how many of the first keys it sees; none if its lengths are bad
  };

  // With query lengths, the workspace holds where each sequence's queries end.
  static int* take_workspace(const Sequences& sequences, Arena& arena) {
    return sequences.query_lengths != nullptr ? arena.take<int>(sequences.count) : nullptr;
  }

  // It may launch a kernel, to fill `ends`.
  KeysOfQueries(const Sequences& sequences, const CacheLayout& keys, int* ends, const Queue& queue);

  __device__ Query query(int token) const {
    if (is_listed_) return {token, max_length_};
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
    return {sequence, length < 0 ? 0
                                 : static_cast<int>(
                                       visible_keys(causal_, token - first, end - first, length))};
  }

  // Negative for a gap, a bad index, or a key that the query does not see.
  __device__ int64_t slot_of(const Query& query, int position) const {
    if (position >= query.visible) return Indices::kSkipped;
    const int64_t first_entry = query.sequence * table_width_;
    if (is_listed_) return table_.below(keys_.capacity(), first_entry + position);
    const int64_t entry = keys_.page_of(position);
    const int64_t page = table_.from_zero_below(keys_.pages, first_entry + entry);
    return page < 0 ? page : (page - entry) * keys_.page_size + position;
  }

 private:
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
  int64_t table_width_;
  const int* ends_;
  CacheLayout keys_;
  Indices table_;
  Indices lengths_;
};

}  // namespace latentops::cuda
