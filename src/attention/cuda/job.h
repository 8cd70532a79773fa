// What the attention kernels share: how the work is cut into blocks, and where results go.
#pragma once

#include <cstdint>

#include "attention/cuda/key_block.h"
#include "attention/cuda/keys_of_queries.h"
#include "attention/cuda/softmax.h"
#include "rows/cuda/source.h"

namespace latentops::cuda {

// A block sums this many columns of the values.
inline constexpr int kBlockColumns = 512;

// A context is cut by its own length alone, so that its bits do not depend on the batch.
inline constexpr int kShortestSplit = 512;
inline constexpr int kMostSplits = 64;

__device__ inline int split_length(int visible) {
  constexpr int kBlockOfEach = kMostSplits * kBlockKeys;
  return max(kShortestSplit, (visible + kBlockOfEach - 1) / kBlockOfEach * kBlockKeys);
}

// A block's share of a call: some heads of one query, over one split of its keys or all of them.
struct Task {
  int token;
  int first_head;
  int first_column;
  int split;
  KeysOfQueries::Query query;
  int begin;
  int end;

  __device__ bool ends_a_split(int first_key) const {
    return first_key + kBlockKeys >= end ||
           (first_key + kBlockKeys) % split_length(query.visible) == 0;
  }
};

struct AttentionJob {
  KeysOfQueries keys_of;
  Operands operands;
  float scale;  // for base 2
  Sinks sinks;
  Rows out;
  CacheLayout lse;

  int64_t tokens;
  int heads_of_block;
  int head_blocks;
  int column_blocks;
  int splits;  // the most that a context may have; 1 if a block takes all of them
  // With more: [T, H, splits], and [T, H, splits, pitch].
  Softmax* split_softmaxes;
  float* split_values;
  int pitch;

  int64_t blocks() const { return tokens * splits * head_blocks * column_blocks; }

  // Neighbouring blocks read the same keys, and so find them in L2.
  __device__ Task task() const {
    unsigned rest = blockIdx.x;
    const auto take = [&](unsigned count) {
      const unsigned number = rest % count;
      rest /= count;
      return static_cast<int>(number);
    };
    Task task{};
    task.first_column = take(column_blocks) * kBlockColumns;
    task.first_head = take(head_blocks) * heads_of_block;
    task.split = take(splits);
    task.token = static_cast<int>(rest);
    task.query = keys_of.query(task.token);
    const int length = split_length(task.query.visible);
    task.begin = task.split * length;
    task.end = splits > 1 ? min(task.begin + length, task.query.visible) : task.query.visible;
    return task;
  }

  // The two segments of the block of keys that starts at `first`.
  __device__ const Source* keys_at(int first) const {
    return operands.keys[keys_of.cache_of(first)];
  }

  __device__ bool is_idle(const Task& task) const { return splits > 1 && task.begin >= task.end; }

  __device__ int64_t split_row(int64_t token, int head, int split) const {
    return (token * operands.heads + head) * splits + split;
  }

  __device__ void store_result(int64_t token, int head, int column, const Softmax& softmax,
                               const Octet& sums) const {
    const float sink = sinks ? sinks[head] : -kInfinity;
    out.store(out.layout.row(0, token, head), column, sums * softmax.normaliser(sink));
    if (column == 0) *reinterpret_cast<float*>(lse.row(0, token, head)) = softmax.lse();
  }

  // Heads and columns past the last are left out.
  __device__ void store(const Task& task, int head, int column, const Softmax& softmax,
                        const Octet& sums) const {
    if (head >= operands.heads || column >= out.width) return;
    if (splits == 1) return store_result(task.token, head, column, softmax, sums);
    const int64_t row = split_row(task.token, head, task.split);
    store_floats(split_values + row * pitch + column, sums);
    if (column == 0) split_softmaxes[row] = softmax;
  }
};

inline bool has_byte_scales(const Scoring& scoring) {
  return scoring.keys[0].groups.are_bytes() || scoring.extra_keys[0].groups.are_bytes();
}

// Tensor cores take bf16 queries, and fp16 ones over an fp16 cache, up to DeepSeek's widths.
// Two caches must both have the queries' type, and DeepSeek V4's formats are left out. Plain
// arithmetic takes all else.
bool fits_tensor_cores(const Scoring& scoring);
void attend_on_tensor_cores(const AttentionJob& job, const Queue& queue);
void attend_plainly(const AttentionJob& job, bool has_byte_scales, const Queue& queue);

}  // namespace latentops::cuda
