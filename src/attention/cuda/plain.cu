// Attention in fp32, for any types and widths. Each warp has four heads.
#include "attention/cuda/job.h"
#include "cuda/launch.h"

namespace latentops::cuda {
namespace {

constexpr int kHeads = PlainTile::kHeadsOfWarp;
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
  PlainTile::Shared tile;
  alignas(16) float weights[PlainTile::kWarps][kTileKeys][kHeads];
  int64_t slots[PlainTile::kWarps][kTileKeys];
  PaddedSums totals[PlainTile::kThreads];  // Registers have room only for the current part.
};

__device__ int column_of(const Task& task, int octet) {
  return task.first_column + kOctet * (octet * kLanes + lane());
}

// A lane's softmax sums its own keys' weights, until the part ends.
__device__ void weigh(const PlainTile& tile, float scale, int64_t slot, Sums& part,
                      Shared& shared) {
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    const float score = slot < 0 ? -kInfinity : tile.products[h] * scale;
    const float factor = part.softmax[h].raise_to(max_of_lanes(score));
#pragma unroll
    for (Octet& values : part.values[h]) values = values * factor;
    const float weight = part.softmax[h].weight_of(score);
    part.softmax[h].sum += weight;
    shared.weights[warp()][lane()][h] = weight;
  }
  shared.slots[warp()][lane()] = slot;
}

__device__ void add_values(const Part& latent, const Task& task, const Shared& shared, Sums& part) {
#pragma unroll 1
  for (int key = 0; key < kTileKeys; ++key) {
    const int64_t slot = shared.slots[warp()][key];
    if (slot < 0) continue;
    const Part::Place place = latent.place(slot);
#pragma unroll
    for (int o = 0; o < kOctets; ++o) {
      if (column_of(task, o) >= latent.width) continue;
      const Octet values = latent.read(place, column_of(task, o));
#pragma unroll
      for (int h = 0; h < kHeads; ++h) {
        const float weight = shared.weights[warp()][key][h];
        Octet& sums = part.values[h][o];
        sums = Octet::of([&](int i) { return fmaf(weight, values[i], sums[i]); });
      }
    }
  }
}

__device__ void fold(Sums& part, Sums& total) {
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    const Softmax::Shares shares =
        total.softmax[h].fold({part.softmax[h].largest, sum_of_lanes(part.softmax[h].sum)});
#pragma unroll
    for (int o = 0; o < kOctets; ++o) {
      Octet& sums = total.values[h][o];
      sums = Octet::of([&](int i) { return shares.mix(sums[i], part.values[h][o][i]); });
    }
  }
  part = {};
}

__global__ void __launch_bounds__(PlainTile::kThreads, 2)
    attend_in_fp32(const __grid_constant__ AttentionJob job) {
  auto& shared = *reinterpret_cast<Shared*>(shared_memory());
  const Task task = job.task();
  if (job.is_idle(task)) return;
  Sums part;
  Sums& total = shared.totals[thread()].sums = part;
  for (int first = task.begin; first < task.end; first += kTileKeys) {
    const int64_t slot = job.keys_of.slot_of(task.query, first + lane());
    const PlainTile tile(job.operands, task.token, task.first_head, slot, shared.tile);
    weigh(tile, job.scale, slot, part, shared);
    __syncwarp();
    add_values(job.operands.keys[0], task, shared, part);
    if (task.ends_a_part(first)) fold(part, total);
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

void attend_plainly(const AttentionJob& job, const Queue& queue) {
  launch(queue, attend_in_fp32, {job.blocks(), PlainTile::kThreads, sizeof(Shared)}, job);
}

}  // namespace latentops::cuda
