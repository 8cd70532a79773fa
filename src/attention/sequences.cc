#include "attention/sequences.h"

#include <algorithm>

#include "core/interrupt.h"
#include "latentops/check.h"
#include "latentops/numbers.h"

namespace latentops {
namespace {

constexpr int64_t kEntriesPerInterruptCheck = 1 << 16;

// Without queries, the batch's size is bounded by no memory: its lengths may all be one value.
int64_t distinct_sequences(const Sequences& sequences) {
  const auto is_broadcast = [](const Tensor* lengths) {
    return lengths != nullptr && lengths->strides[0] == 0;
  };
  const bool are_alike = is_broadcast(sequences.lengths) && is_broadcast(sequences.query_lengths);
  return sequences.tokens == 0 && are_alike ? std::min<int64_t>(sequences.count, 1)
                                            : sequences.count;
}

void check_query_lengths(const Sequences& sequences) {
  const InterruptCheck check_interrupt;
  int64_t total = 0;
  for (int64_t b = 0; b < distinct_sequences(sequences); ++b) {
    if (b % kEntriesPerInterruptCheck == 0) check_interrupt();
    const int64_t queries = sequences.queries_of(b);
    if (queries < 0 || queries > sequences.tokens) {
      refuse(ErrorKind::value, "query_lens", text("0 to ", sequences.tokens, ", the query tokens"),
             text(queries, " at position ", b));
    }
    total += queries;
  }
  if (total == sequences.tokens) return;
  refuse(ErrorKind::value, "query_lens", text("a sum of ", sequences.tokens, ", the query tokens"),
         text(total));
}

void check_length(const Sequences& sequences, int64_t sequence) {
  const int64_t length = sequences.length_of(sequence);
  if (length >= 0 && length <= sequences.max_length) return;
  refuse(length < 0 ? ErrorKind::value : ErrorKind::index, "seq_lens",
         text("0 to ", sequences.max_length,
              sequences.max_length < kMaxTokens ? ", what block_table holds" : ""),
         text(length, " at position ", sequence));
}

}  // namespace

Sequences Sequences::paged(int64_t tokens, const Tensor& block_table, const Tensor& seq_lens,
                           const Tensor& query_lens, int64_t page_size, bool causal) {
  const auto limited = [](int64_t size) { return std::min(size, kMaxTokens); };
  return {.order = KeyOrder::paged,
          .count = seq_lens.shape[0],
          .tokens = tokens,
          .max_length = limited(limited(block_table.shape[1]) * limited(page_size)),
          .table = &block_table,
          .lengths = &seq_lens,
          .query_lengths = query_lens ? &query_lens : nullptr,
          .causal = causal};
}

Sequences Sequences::listed(const char* name, const Tensor& slots) {
  return {.order = KeyOrder::listed,
          .count = slots.shape[0],
          .tokens = slots.shape[0],
          .max_length = slots.shape[1],
          .table = &slots,
          .table_name = name};
}

void Sequences::refuse_entry(int64_t value, int64_t sequence, int64_t entry,
                             const CacheLayout& cache) const {
  if (order == KeyOrder::listed) {
    refuse(ErrorKind::index, table_name,
           text("values below ", cache.capacity(), ", the cache's slots"),
           text(value, " at position ", sequence * max_length + entry));
  }
  refuse(ErrorKind::index, table_name, text("one of the cache's ", cache.pages, " pages"),
         text(value, " at [", sequence, ", ", entry, "]"));
}

void check_queries(Named queries) {
  const Dims& shape = queries.tensor.shape;
  check_token_count(queries.name, shape[-3]);
  check_width(queries.name, shape[-1]);
  if (shape[-2] <= kMaxHeads) return;
  refuse(ErrorKind::value, queries.name, text("at most ", kMaxHeads, " heads"), text(shape[-2]));
}

void check_paged_shapes(Named queries, const Tensor& block_table, const Tensor& seq_lens,
                        const Tensor& query_lens) {
  check_rank("block_table", block_table, 2, "[B, pages of a sequence]");
  const int64_t count = block_table.shape[0];
  const int64_t tokens = queries.tensor.shape[0];
  check_token_count("block_table", count);
  check_shape("seq_lens", seq_lens, {count});
  if (query_lens) return check_shape("query_lens", query_lens, {count});
  if (tokens == count) return;
  refuse(ErrorKind::value, queries.name,
         text(count, " tokens, one for each sequence, as there is no query_lens"), text(tokens));
}

void check_window(int64_t window, bool causal) {
  if (window == kNoWindow) return;
  if (window < 1) refuse(ErrorKind::value, "window", "at least 1 key, or none", text(window));
  if (!causal) refuse(ErrorKind::value, "window", "none, as causal is false", text(window));
}

void check_lengths(const Sequences& sequences) {
  check_query_lengths(sequences);
  const InterruptCheck check_interrupt;
  for (int64_t b = 0; b < distinct_sequences(sequences); ++b) {
    if (b % kEntriesPerInterruptCheck == 0) check_interrupt();
    check_length(sequences, b);
  }
}

void check_table(const Sequences& sequences, int64_t heads, const CacheLayout& cache) {
  const bool is_listed = sequences.order == KeyOrder::listed;
  if (!is_listed) check_lengths(sequences);
  const InterruptCheck check_interrupt;
  for (int64_t b = 0, checked = 0; b < distinct_sequences(sequences); ++b) {
    if (b % kEntriesPerInterruptCheck == 0) check_interrupt();
    if (heads == 0 || sequences.queries_of(b) == 0) continue;
    const KeyRange keys = is_listed ? KeyRange{0, sequences.max_length} : sequences.reach_of(b);
    const int64_t keys_of_entry = is_listed ? 1 : cache.page_size;
    if (keys.size() == 0) continue;
    for (int64_t entry = keys.begin / keys_of_entry; entry * keys_of_entry < keys.end; ++entry) {
      if (is_listed) {  // Each of these refuses a bad entry as it reads it.
        sequences.slot_of(b, entry, cache);
      } else {
        sequences.page_at(b, entry, cache);
      }
      if (++checked % kEntriesPerInterruptCheck == 0) check_interrupt();
    }
  }
}

}  // namespace latentops
