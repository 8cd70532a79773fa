// Plans a call, and folds the splits of long contexts.
#include <algorithm>

#include "attention/cuda/job.h"
#include "cuda/launch.h"

namespace latentops::cuda {
namespace {

// A context is split among blocks unless there are enough without, or the splits take too much
// room.
constexpr int64_t kEnoughBlocks = 1024;
constexpr int64_t kMostSplitBytes = int64_t{512} << 20;
constexpr int kFoldThreads = 128;

// Construction only lays out the workspace.
struct Plan {
  Plan(const Scoring& scoring, Arena& arena)
      : on_tensor_cores(fits_tensor_cores(scoring)),
        heads_of_block(on_tensor_cores && scoring.heads > kTeamHeads ? 2 * kTeamHeads : kTeamHeads),
        head_blocks(static_cast<int>(ceil_div(scoring.heads, heads_of_block))),
        pitch(static_cast<int>(round_up(scoring.keys[0].width, kOctet))),
        ends(KeysOfQueries::take_workspace(scoring.sequences, arena)) {
    const Sequences& sequences = scoring.sequences;
    const int64_t wanted = std::min<int64_t>(
        kMostSplits, ceil_div(KeysOfQueries::most_visible(scoring), kShortestSplit));
    if (wanted <= 1 || sequences.tokens * head_blocks >= kEnoughBlocks) return;
    const int64_t rows = sequences.tokens * scoring.heads * wanted;
    if (rows * pitch * int64_t{sizeof(float)} > kMostSplitBytes) return;
    splits = static_cast<int>(wanted);
    split_softmaxes = arena.take<Softmax>(rows);
    split_values = arena.take<float>(rows * pitch);
  }

  bool on_tensor_cores;
  int heads_of_block;
  int head_blocks;
  int pitch;
  int* ends;
  int splits = 1;
  Softmax* split_softmaxes = nullptr;
  float* split_values = nullptr;
};

// A thread for each octet of the result.
__global__ void __launch_bounds__(kFoldThreads, 1)
    fold_splits(const __grid_constant__ AttentionJob job) {
  const Division place = divide(thread_of_grid(), job.pitch / kOctet);
  const Division row = divide(place.quotient, job.operands.heads);
  if (row.quotient >= job.tokens) return;
  const auto token = static_cast<int>(row.quotient);
  const auto head = static_cast<int>(row.remainder);
  const int column = kOctet * static_cast<int>(place.remainder);
  const int visible = job.keys_of.query(token).visible;
  const int length = split_length(visible);
  const int splits = (visible + length - 1) / length;

  Softmax softmax;
  Octet sums{};
#pragma unroll 4
  for (int split = 0; split < splits; ++split) {
    const int64_t at = job.split_row(token, head, split);
    const Octet values = load_floats(job.split_values + at * job.pitch + column);
    const Softmax::Shares shares = softmax.fold(job.split_softmaxes[at]);
    sums = Octet::of([&](int i) { return shares.mix(sums[i], values[i]); });
  }
  job.store_result(token, head, column, softmax, sums);
}

}  // namespace

size_t attention_workspace(const Attention& attention) {
  Arena arena;
  const Plan plan(attention.scoring, arena);
  return plan.splits > 1 || attention.scoring.sequences.query_lengths != nullptr ? arena.size() : 0;
}

void attend(const Attention& attention, Queue& queue) {
  const Scoring& scoring = attention.scoring;
  const int64_t tokens = scoring.sequences.tokens;
  if (tokens == 0 || scoring.heads == 0) return;
  Arena arena = queue.workspace(attention_workspace(attention));
  const Plan plan(scoring, arena);
  const AttentionJob job{.keys_of = {scoring, plan.ends, queue},
                         .operands = Operands(scoring),
                         .scale = static_cast<float>(scoring.scale * std::numbers::log2e),
                         .sinks = attention.sinks,
                         .out = Rows(attention.out),
                         .lse = attention.lse.layout,
                         .tokens = tokens,
                         .heads_of_block = plan.heads_of_block,
                         .head_blocks = plan.head_blocks,
                         .column_blocks = static_cast<int>(ceil_div(plan.pitch, kBlockColumns)),
                         .splits = plan.splits,
                         .split_softmaxes = plan.split_softmaxes,
                         .split_values = plan.split_values,
                         .pitch = plan.pitch};
  if (plan.on_tensor_cores) {
    attend_on_tensor_cores(job, queue);
  } else {
    attend_plainly(job, has_byte_scales(scoring), queue);
  }
  if (plan.splits == 1) return;
  const int64_t octets = tokens * scoring.heads * plan.pitch / kOctet;
  launch(queue, fold_splits, {ceil_div(octets, kFoldThreads), kFoldThreads}, job);
}

}  // namespace latentops::cuda
