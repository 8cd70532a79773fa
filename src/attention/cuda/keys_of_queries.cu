#include "attention/cuda/keys_of_queries.h"

#include <cub/block/block_scan.cuh>

#include "cuda/launch.h"
#include "cuda/ptx.h"

namespace latentops::cuda {
namespace {

constexpr int kThreads = 256;
using Scan = cub::BlockScan<int64_t, kThreads>;

struct Job {
  Indices query_lengths;
  int64_t count;
  int64_t tokens;
  int* ends;
};

// One block. A bad length counts as 0, and no sequence ends past the last token.
__global__ void __launch_bounds__(kThreads, 1) find_query_ends(const __grid_constant__ Job job) {
  auto& storage = *reinterpret_cast<Scan::TempStorage*>(shared_memory());
  int64_t total = 0;
  for (int64_t first = 0; first < job.count; first += kThreads) {
    const int64_t sequence = first + thread();
    const int64_t length =
        sequence < job.count ? job.query_lengths.from_zero_below(job.tokens + 1, sequence) : 0;
    int64_t end = 0;
    int64_t added = 0;
    Scan(storage).InclusiveSum(length < 0 ? 0 : length, end, added);
    if (sequence < job.count)
      job.ends[sequence] = static_cast<int>(total + end < job.tokens ? total + end : job.tokens);
    total += added;
    __syncthreads();
  }
  if (thread() == 0 && total != job.tokens)
    job.query_lengths.alarm().raise(Rule::sum, job.tokens, total, 0);
}

}  // namespace

KeysOfQueries::KeysOfQueries(const Scoring& scoring, int* ends, const Queue& queue)
    : is_listed_(scoring.sequences.order == KeyOrder::listed),
      causal_(scoring.sequences.causal),
      count_(static_cast<int>(scoring.sequences.count)),
      max_length_(static_cast<int>(scoring.sequences.max_length)),
      extra_start_(static_cast<int>(extra_start(scoring))),
      extra_length_(static_cast<int>(scoring.extra_sequences.max_length)),
      window_(scoring.sequences.window),
      extra_capacity_(scoring.extra_keys[0].layout.capacity()),
      table_width_(scoring.sequences.table->shape[1]),
      ends_(ends),
      keys_(scoring.keys[0].layout),
      table_(scoring.sequences.table, scoring.sequences.table_name, queue),
      extra_table_(scoring.extra_sequences.table, scoring.extra_sequences.table_name, queue),
      lengths_(scoring.sequences.lengths, "seq_lens", queue) {
  const Sequences& sequences = scoring.sequences;
  if (sequences.query_lengths == nullptr) return;
  const Job job{
      {sequences.query_lengths, "query_lens", queue}, sequences.count, sequences.tokens, ends};
  launch(queue, find_query_ends, {1, kThreads, sizeof(Scan::TempStorage)}, job);
}

}  // namespace latentops::cuda
