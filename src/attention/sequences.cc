#include "attention/sequences.h"

#include "latentops/check.h"
#include "latentops/numbers.h"

namespace latentops {
namespace {

void check_query_lengths(const Sequences& sequences) {
  int64_t total = 0;
  for (int64_t b = 0; b < sequences.count; ++b) {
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

}  // namespace

Sequences Sequences::paged(int64_t tokens, const Tensor& block_table, const Tensor& seq_lens,
                           const Tensor& query_lens, int64_t page_size, bool causal) {
  const auto limited = [](int64_t count) { return std::min(count, kMaxTokens); };
  return {.order = KeyOrder::paged,
          .count = seq_lens.shape[0],
          .tokens = tokens,
          .max_length = limited(limited(block_table.shape[1]) * limited(page_size)),
          .table = &block_table,
          .lengths = &seq_lens,
          .query_lengths = query_lens ? &query_lens : nullptr,
          .causal = causal};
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

void check_paged_indices(const Sequences& sequences, int64_t pages, int64_t page_size) {
  check_query_lengths(sequences);
  for (int64_t b = 0; b < sequences.count; ++b) {
    const int64_t length = sequences.length_of(b);
    if (length < 0 || length > sequences.max_length) {
      refuse(length < 0 ? ErrorKind::value : ErrorKind::index, "seq_lens",
             text("0 to ", sequences.max_length,
                  sequences.max_length < kMaxTokens ? ", what block_table holds" : ""),
             text(length, " at position ", b));
    }
    for (int64_t entry = 0; entry * page_size < length; ++entry) {
      const int64_t page = index_at(*sequences.table, b, entry);
      if (page >= 0 && page < pages) continue;
      refuse(ErrorKind::index, "block_table", text("one of the cache's ", pages, " pages"),
             text(page, " at [", b, ", ", entry, "]"));
    }
  }
}

}  // namespace latentops
