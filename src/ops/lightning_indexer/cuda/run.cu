#include <algorithm>
#include <bit>

#include "ops/lightning_indexer/cuda/wave.h"
#include "ops/lightning_indexer/op.h"

namespace latentops::ops::lightning_indexer {
namespace {

// A wave has as many tokens as fit in this, or else one.
constexpr int64_t kWaveBytes = int64_t{256} << 20;
constexpr int64_t kKeysOfBlock = 512;
constexpr int64_t kMostBlocksOfToken = 256;

// Construction only lays out the workspace.
struct Plan {
  Plan(const Sequences& sequences, int64_t top_k, Arena& arena)
      : order_pitch(round_up(std::max<int64_t>(sequences.max_length, 1), cuda::kLanes)),
        rank_pitch(
            static_cast<int>(std::bit_ceil(static_cast<uint64_t>(std::min(top_k, order_pitch))))),
        ends(cuda::KeysOfQueries::take_workspace(sequences, arena)) {
    const int64_t spilled = rank_pitch > cuda::kMostSharedRanks ? rank_pitch : 0;
    const int64_t fitting =
        kWaveBytes / (order_pitch * int64_t{sizeof *orders} + spilled * int64_t{sizeof *ranks});
    tokens = std::min(sequences.tokens, std::max<int64_t>(fitting, 1));
    orders = arena.take<uint32_t>(tokens * order_pitch);
    if (spilled > 0) ranks = arena.take<cuda::Rank>(tokens * spilled);
  }

  int64_t order_pitch;
  int rank_pitch;
  int* ends;
  int64_t tokens;
  uint32_t* orders;
  cuda::Rank* ranks = nullptr;
};

}  // namespace

size_t cuda_workspace(const Args& args) {
  Arena arena;
  const Plan plan(scoring_of(args).sequences, args.top_k, arena);
  return plan.tokens > 0 ? arena.size() : 0;
}

void run_on_cuda(const Args& args, cuda::Queue& queue) {
  const Scoring scoring = scoring_of(args);
  const int64_t tokens = scoring.sequences.tokens;
  if (tokens == 0) return;
  Arena arena = queue.workspace(cuda_workspace(args));
  const Plan plan(scoring.sequences, args.top_k, arena);
  cuda::Wave wave{.keys_of = {scoring, plan.ends, queue},
                  .operands = cuda::Operands(scoring),
                  .weights = cuda::Rows(RowSource::of(with_axis(args.weights, 1))),
                  .first_token = 0,
                  .tokens = 0,
                  .blocks_of_token = static_cast<int>(
                      std::min(kMostBlocksOfToken, ceil_div(plan.order_pitch, kKeysOfBlock))),
                  .order_pitch = plan.order_pitch,
                  .orders = plan.orders,
                  .rank_pitch = plan.rank_pitch,
                  .ranks = plan.ranks,
                  .top_k = static_cast<int>(args.top_k),
                  .returns_slots = args.return_slots,
                  .out = static_cast<int32_t*>(args.out.data),
                  .out_pitch = args.out.strides[0]};
  for (; wave.first_token < tokens; wave.first_token += wave.tokens) {
    wave.tokens = static_cast<int>(std::min(plan.tokens, tokens - wave.first_token));
    cuda::score_keys(wave, queue);
    cuda::select_keys(wave, queue);
  }
}

}  // namespace latentops::ops::lightning_indexer
