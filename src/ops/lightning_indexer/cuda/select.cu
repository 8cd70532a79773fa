// A block for each token. It finds the worst rank to keep a digit at a time, gathers the ranks up
// to that, and sorts them. Ranks are distinct, so the order of gathering leaves no trace.
#include <cub/block/block_scan.cuh>

#include "cuda/launch.h"
#include "ops/lightning_indexer/cuda/wave.h"

namespace latentops::cuda {
namespace {

constexpr int kDigitBits = 10;
constexpr int kThreads = 1 << kDigitBits;  // one for each digit
constexpr int kPositionBits = 28;
constexpr int kRankBits = 32 + kPositionBits;
static_assert(kMaxTokens <= 1 << kPositionBits && kRankBits % kDigitBits == 0);

using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

// Ranks that start with `prefix` are the candidates, and `wanted` of them are to be kept.
struct Search {
  Rank prefix;
  int candidates;
  int wanted;
};

struct Shared {
  Rank ranks[kMostSharedRanks];
  int counts[kThreads];
  Scan::TempStorage scan;
  Search search;
  KeysOfQueries::Query query;
  int gathered;
};

template <class Visit>
__device__ void for_each_rank(const uint32_t* orders, int count, Visit visit_rank) {
  // Several loads in flight.
  constexpr int kAtOnce = 4;
  for (int first = thread(); first < count; first += kAtOnce * kThreads) {
    uint32_t loaded[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) loaded[i] = orders[min(first + i * kThreads, count - 1)];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int position = first + i * kThreads;
      if (position < count) visit_rank(Rank{loaded[i]} << kPositionBits | position);
    }
  }
}

// Exactly `kept` of the ranks are below the result.
__device__ Rank find_bar(const uint32_t* orders, int count, int kept, Shared& shared) {
  Search search{0, count, kept};
  int shift = kRankBits;
  while (search.wanted < search.candidates) {
    shift -= kDigitBits;
    shared.counts[thread()] = 0;
    __syncthreads();
    for_each_rank(orders, count, [&](Rank rank) {
      if (rank >> shift >> kDigitBits == search.prefix)
        atomicAdd(&shared.counts[(rank >> shift) % kThreads], 1);
    });
    __syncthreads();
    const int own = shared.counts[thread()];
    int up_to_own = 0;
    int all = 0;
    Scan(shared.scan).InclusiveSum(own, up_to_own, all);
    const int wanted = search.wanted - (up_to_own - own);
    if (wanted > 0 && wanted <= own)
      shared.search = {search.prefix << kDigitBits | thread(), own, wanted};
    __syncthreads();
    search = shared.search;
  }
  return (search.prefix + 1) << shift;
}

// Bitonic, as CUB's block sorts need their size when they are compiled. `size` is a power of two.
__device__ void sort(Rank* ranks, int size) {
  for (int run = 2; run <= size; run *= 2) {
    for (int gap = run / 2; gap > 0; gap /= 2) {
      for (int pair = thread(); pair < size / 2; pair += kThreads) {
        const int low = 2 * pair - (pair & (gap - 1));
        const Rank a = ranks[low];
        const Rank b = ranks[low + gap];
        if ((a > b) == ((low & run) == 0)) ranks[low] = b, ranks[low + gap] = a;
      }
      __syncthreads();
    }
  }
}

__global__ void __launch_bounds__(kThreads, 1) select_best(const __grid_constant__ Wave wave) {
  auto& shared = *reinterpret_cast<Shared*>(shared_memory());
  const int token = wave.first_token + static_cast<int>(blockIdx.x);
  // One thread reads the length. If it changed meanwhile and the threads disagreed on it, they
  // could gather more ranks than there is room for.
  if (thread() == 0) shared.query = wave.keys_of.query(token);
  __syncthreads();
  const KeysOfQueries::Query query = shared.query;
  const uint32_t* const orders = wave.orders + blockIdx.x * wave.order_pitch;
  Rank* const ranks =
      wave.ranks != nullptr ? wave.ranks + int64_t{blockIdx.x} * wave.rank_pitch : shared.ranks;
  const int kept = min(wave.top_k, query.visible);
  int size = 1;
  while (size < kept) size *= 2;

  const Rank bar = find_bar(orders, query.visible, kept, shared);
  if (thread() == 0) shared.gathered = 0;
  __syncthreads();
  for_each_rank(orders, query.visible, [&](Rank rank) {
    if (rank < bar) ranks[atomicAdd(&shared.gathered, 1)] = rank;
  });
  for (int i = kept + thread(); i < size; i += kThreads) ranks[i] = ~Rank{0};
  __syncthreads();
  sort(ranks, size);

  for (int i = thread(); i < wave.top_k; i += kThreads) {
    int result = -1;
    if (i < kept && ranks[i] >> kPositionBits != kAbsent) {
      const auto position = static_cast<int>(ranks[i] % (1 << kPositionBits));
      result =
          wave.returns_slots ? static_cast<int>(wave.keys_of.slot_of(query, position)) : position;
    }
    wave.out[token * wave.out_pitch + i] = result;
  }
}

}  // namespace

void select_keys(const Wave& wave, const Queue& queue) {
  launch(queue, select_best, {wave.tokens, kThreads, sizeof(Shared)}, wave);
}

}  // namespace latentops::cuda
