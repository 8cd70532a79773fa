// Which keys each query of a call sees, and where they lie.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cache/checks.h"
#include "core/walk.h"
#include "latentops/ops.h"
#include "rows/layout.h"

namespace latentops {

// Bounds the workspace of the indexer, which holds all of a token's heads at once.
inline constexpr int64_t kMaxHeads = int64_t{1} << 16;

enum class KeyOrder {
  dense,   // Sequence b is page b, of the queries too.
  paged,   // Row b of the table lists its pages. The queries are packed in one page.
  listed,  // It is query b alone, and row b of the table lists its slots. Negative ones are gaps.
};

// Positions [begin, end) of a sequence.
struct KeyRange {
  int64_t begin = 0;
  int64_t end = 0;

  LATENTOPS_ANYWHERE int64_t size() const { return end - begin; }
};

// The keys that one of a sequence's queries sees. Neither bound falls from a query to the next.
LATENTOPS_ANYWHERE inline KeyRange visible_keys(bool causal, int64_t window, int64_t query,
                                                int64_t queries, int64_t length) {
  const int64_t later = causal ? queries - 1 - query : 0;
  const int64_t end = later < length ? length - later : 0;
  return {window != kNoWindow && window < end ? end - window : 0, end};
}

struct Sequences {
  KeyOrder order = KeyOrder::dense;
  int64_t count = 0;
  int64_t tokens = 0;      // queries in all
  int64_t max_length = 0;  // keys in one
  const Tensor* table = nullptr;
  const Tensor* lengths = nullptr;        // null if all have max_length
  const Tensor* query_lengths = nullptr;  // null if all have as many
  bool causal = false;
  int64_t window = kNoWindow;
  const char* table_name = "block_table";

  static Sequences paged(int64_t tokens, const Tensor& block_table, const Tensor& seq_lens,
                         const Tensor& query_lens, int64_t page_size, bool causal);
  static Sequences listed(const char* name, const Tensor& slots);

  int64_t queries_of(int64_t sequence) const {
    return query_lengths != nullptr ? index_at(*query_lengths, sequence) : tokens / count;
  }

  // Gaps at the end of a list are left out, so that padding changes no bits.
  int64_t length_of(int64_t sequence) const {
    if (lengths != nullptr) return index_at(*lengths, sequence);
    int64_t length = max_length;
    while (order == KeyOrder::listed && length > 0 && index_at(*table, sequence, length - 1) < 0)
      --length;
    return length;
  }

  KeyRange visible(int64_t query, int64_t queries, int64_t length) const {
    return visible_keys(causal, window, query, queries, length);
  }

  // The keys that any of a sequence's queries sees.
  KeyRange reach_of(int64_t sequence) const {
    const int64_t length = length_of(sequence);
    return {visible(0, queries_of(sequence), length).begin, length};
  }

  // The most keys that one query may see, whatever the lengths are.
  int64_t most_visible() const { return visible(0, 1, max_length).size(); }

  // Negative for a gap. A table is too large to copy, and may have changed since it was checked, so
  // each entry is bounded here as it is read.
  int64_t slot_of(int64_t sequence, int64_t position, const CacheLayout& cache) const {
    if (order == KeyOrder::listed) {
      const int64_t slot = index_at(*table, sequence, position);
      if (slot >= cache.capacity()) refuse_entry(slot, sequence, position, cache);
      return slot;
    }
    const int64_t entry = position / cache.page_size;
    const int64_t page = order == KeyOrder::dense ? sequence : page_at(sequence, entry, cache);
    return page * cache.page_size + position % cache.page_size;
  }

  int64_t page_at(int64_t sequence, int64_t entry, const CacheLayout& cache) const {
    const int64_t page = index_at(*table, sequence, entry);
    if (page < 0 || page >= cache.pages) refuse_entry(page, sequence, entry, cache);
    return page;
  }

  [[noreturn, gnu::cold]] void refuse_entry(int64_t value, int64_t sequence, int64_t entry,
                                            const CacheLayout& cache) const;
};

// `queries` is [T, H, D].
void check_queries(Named queries);
void check_paged_shapes(Named queries, const Tensor& block_table, const Tensor& seq_lens,
                        const Tensor& query_lens);
void check_window(int64_t window, bool causal);
void check_lengths(const Sequences& sequences);
// The lengths, and the entries of the table that they reach. A sequence with no queries, or a call
// with no heads, reaches none: a broadcast table could otherwise take for ever to check.
void check_table(const Sequences& sequences, int64_t heads, const CacheLayout& cache);

}  // namespace latentops
