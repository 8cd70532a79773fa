// Attention in fp32, for any types and widths. Each warp has four heads.
#include "attention/cuda/job.h"
#include "cuda/launch.h"

namespace latentops::cuda {
namespace {

constexpr int kHeads = PlainBlock::kHeadsOfWarp;
constexpr int kOctets = kBlockColumns / kOctet / kLanes;  // of a lane

struct Sums {
  Softmax softmax[kHeads];
  Octet values[kHeads][kOctets] = {};
};

// An odd number of 16-byte pieces, so that neighbouring threads' lie in different banks.
struct alignas(16) PaddedSums {
  Sums sums;
  std::byte padding[16];
};
static_assert(sizeof(PaddedSums) / 16 % 2 == 1);

struct Shared {
  PlainBlock::Shared block;
  alignas(16) float weights[PlainBlock::kWarps][kBlockKeys][kHeads];
  int64_t slots[PlainBlock::kWarps][kBlockKeys];
  PaddedSums totals[PlainBlock::kThreads];  // Registers have room only for the current split.
};

__device__ int column_of(const Task& task, int octet) {
  return task.first_column + kOctet * (octet * kLanes + lane());
}

// A lane's softmax sums its own keys' weights, until the split ends.
__device__ void softmax_update(const PlainBlock& block, float scale, int64_t slot, Sums& split,
                               Shared& shared) {
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    const float score = slot < 0 ? -kInfinity : block.products[h] * scale;
    const float factor = split.softmax[h].raise_to(max_of_lanes(score));
#pragma unroll
    for (Octet& values : split.values[h]) values = values * factor;
    const float weight = split.softmax[h].weight_of(score);
    split.softmax[h].sum += weight;
    shared.weights[warp()][lane()][h] = weight;
  }
  shared.slots[warp()][lane()] = slot;
}

template <bool kAnyFormat>
__device__ void gemm_pv(const Source& latent, const Task& task, const Shared& shared, Sums& split) {
#pragma unroll 1
  for (int key = 0; key < kBlockKeys; ++key) {
    const int64_t slot = shared.slots[warp()][key];
    if (slot < 0) continue;
    const Source::Place place = latent.place(slot);
#pragma unroll
    for (int o = 0; o < kOctets; ++o) {
      if (column_of(task, o) >= latent.width) continue;
      const Octet values = read<kAnyFormat>(latent, place, column_of(task, o));
#pragma unroll
      for (int h = 0; h < kHeads; ++h) {
        const float weight = shared.weights[warp()][key][h];
        Octet& sums = split.values[h][o];
        sums = Octet::of([&](int i) { return fmaf(weight, values[i], sums[i]); });
      }
    }
  }
}

__device__ void fold(Sums& split, Sums& total) {
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    const Softmax::Shares shares =
        total.softmax[h].fold({split.softmax[h].largest, sum_of_lanes(split.softmax[h].sum)});
#pragma unroll
    for (int o = 0; o < kOctets; ++o) {
      Octet& sums = total.values[h][o];
      sums = Octet::of([&](int i) { return shares.mix(sums[i], split.values[h][o][i]); });
    }
  }
  split = {};
}

template <bool kAnyFormat>
__global__ void __launch_bounds__(PlainBlock::kThreads, 2)
    attend_in_fp32(const __grid_constant__ AttentionJob job) {
  auto& shared = *reinterpret_cast<Shared*>(shared_memory());
  const Task task = job.task();
  if (job.is_idle(task)) return;
  Sums split;
  Sums& total = shared.totals[thread()].sums = split;
  for (int first = task.begin; first < task.end; first += kBlockKeys) {
    const int64_t slot = job.keys_of.slot_of(task.query, first + lane());
    const PlainBlock block(job.operands, task.token, task.first_head, job.keys_of.cache_of(first),
                           slot, shared.block, std::bool_constant<kAnyFormat>{});
    softmax_update(block, job.scale, slot, split, shared);
    __syncwarp();
    gemm_pv<kAnyFormat>(job.keys_at(first)[0], task, shared, split);
    if (task.ends_a_split(first)) fold(split, total);
  }
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
#pragma unroll
    for (int o = 0; o < kOctets; ++o)
      job.store(task, task.first_head + kHeads * warp() + h, column_of(task, o), total.softmax[h],
                total.values[h][o]);
  }
}

}  // namespace

void attend_plainly(const AttentionJob& job, bool has_byte_scales, const Queue& queue) {
  launch(queue, has_byte_scales ? attend_in_fp32<true> : attend_in_fp32<false>,
         {job.blocks(), PlainBlock::kThreads, sizeof(Shared)}, job);
}

}  // namespace latentops::cuda
