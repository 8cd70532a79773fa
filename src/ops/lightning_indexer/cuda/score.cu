// score = the sum over heads of weight * max(0, query . key)
#include "cuda/launch.h"
#include "ops/lightning_indexer/cuda/wave.h"

namespace latentops::cuda {
namespace {

constexpr int kWarps = PlainBlock::kWarps;
constexpr int kThreads = PlainBlock::kThreads;

// NaN stays.
__device__ float rectified(float product) { return product < 0 ? 0 : product; }

// A token's blocks take its keys in turns of `turn`.
struct Share {
  __device__ Share(const Wave& wave, int turn)
      : token(wave.first_token + static_cast<int>(blockIdx.x) / wave.blocks_of_token),
        query(wave.keys_of.query(token)),
        begin(static_cast<int>(blockIdx.x % wave.blocks_of_token) * turn),
        stride(wave.blocks_of_token * turn) {}

  int token;
  KeysOfQueries::Query query;
  int begin;
  int stride;
};

struct PlainShared {
  PlainBlock::Shared block;
  float sums[kWarps][kBlockKeys];
};

__global__ void __launch_bounds__(kThreads, 3) score_in_fp32(const __grid_constant__ Wave wave) {
  auto& shared = *reinterpret_cast<PlainShared*>(shared_memory());
  const Share share(wave, kBlockKeys);
  for (int first = share.begin; first < share.query.visible; first += share.stride) {
    const int position = first + lane();
    const int64_t slot = wave.keys_of.slot_of(share.query, position);
    float score = 0;
    for (int first_head = 0; first_head < wave.operands.heads; first_head += kTeamHeads) {
      const PlainBlock block(wave.operands, share.token, first_head, 0, slot, shared.block);
#pragma unroll
      for (int h = 0; h < PlainBlock::kHeadsOfWarp; ++h) {
        const int head = first_head + PlainBlock::kHeadsOfWarp * warp() + h;
        if (head < wave.operands.heads)
          score = fmaf(wave.weight(share.token, head), rectified(block.products[h]), score);
      }
    }
    shared.sums[warp()][lane()] = score;
    __syncthreads();
    if (warp() > 0 || position >= share.query.visible) continue;
    for (int other = 1; other < kWarps; ++other) score += shared.sums[other][lane()];
    wave.set_score(share.token, position, slot, score);
  }
}

// On tensor cores. A dot product may take its terms in any order, so each lane's octet of a key is
// its fragments for two instructions, with no trip through shared memory. Queries are cut alike.
constexpr int kMostDepth = 128;
constexpr int kMostHeads = 128;
constexpr int kOctets = kMostDepth / kOctet / 4;  // of a lane: four lanes share a row
constexpr int kKeyGroups = kBlockKeys / 8;

struct alignas(16) TeamQueries {
  uint4 queries[kOctets][2][kLanes];  // of rows lane / 4 and lane / 4 + 8
  float weights[kTeamHeads];
};

__device__ int column_of(int octet) { return kOctet * (4 * octet + lane() % 4); }

template <class T>
__device__ void load_queries(const Wave& wave, int64_t token, TeamQueries* teams) {
  const int heads = wave.operands.heads;
#pragma unroll 1
  for (int eight = warp(); eight < 2 * ceil_div(heads, kTeamHeads); eight += kWarps) {
    const int head = 8 * eight + lane() / 4;
    TeamQueries& team = teams[eight / 2];
#pragma unroll 1
    for (int o = 0; o < kOctets; ++o)
      store_aligned<2>(&team.queries[o][eight % 2][lane()],
                       pack<T>(wave.operands.query(0, token, head, column_of(o))));
    if (lane() % 4 == 0)
      team.weights[head % kTeamHeads] = head < heads ? wave.weight(token, head) : 0;
  }
}

// A warp's 32 keys. fp8 codes are exact in T, so their scales are applied to the products.
template <class T, class Stored>
class Keys {
 public:
  __device__ Keys(const Source& part, int64_t slot_of_lane) {
    const float scale = part.has_group_scales() && slot_of_lane >= 0
                            ? part.group_scale_at(part.place(slot_of_lane), 0)
                            : 1;
#pragma unroll
    for (int g = 0; g < kKeyGroups; ++g) {
      const int64_t slot = __shfl_sync(kAllLanes, slot_of_lane, 8 * g + lane() / 4);
      const std::byte* const row = slot < 0 ? nullptr : part.layout.row(slot, 0);
#pragma unroll
      for (int o = 0; o < kOctets; ++o)
        octets_[g][o] = slot >= 0 && column_of(o) < part.width
                            ? part.load_bytes<sizeof(Stored)>(row, column_of(o))
                            : Packed{};
    }
    // Only now, so that all of the loads are in flight together.
#pragma unroll
    for (int g = 0; g < kKeyGroups; ++g) {
#pragma unroll
      for (Packed& octet : octets_[g]) {
        if constexpr (sizeof(Stored) == 1) octet = pack<T>(unpack<Stored>(octet));
      }
#pragma unroll
      for (int i = 0; i < 2; ++i)
        scales_[g][i] = __shfl_sync(kAllLanes, scale, 8 * g + lane() % 4 * 2 + i);
    }
  }

  __device__ void add_heads(const TeamQueries& team, int heads, int depth) {
    float products[kKeyGroups][4] = {};
#pragma unroll
    for (int o = 0; o < kOctets; ++o) {
      if (4 * kOctet * o >= depth) break;
      const uint4 upper = team.queries[o][0][lane()];
      const uint4 lower = team.queries[o][1][lane()];
#pragma unroll
      for (int g = 0; g < kKeyGroups; ++g) {
        const auto& key = octets_[g][o].words;
        multiply_add<T>(products[g], {{upper.x, lower.x, upper.y, lower.y}}, key[0], key[1]);
        multiply_add<T>(products[g], {{upper.z, lower.z, upper.w, lower.w}}, key[2], key[3]);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int head = lane() / 4 + i / 2 * 8;
      if (head >= heads) continue;
#pragma unroll
      for (int g = 0; g < kKeyGroups; ++g) {
        float& score = scores_[g][i % 2];
        score = fmaf(team.weights[head], rectified(products[g][i] * scales_[g][i % 2]), score);
      }
    }
  }

  // That of the lane's own key.
  __device__ float score() const {
    float own = 0;
#pragma unroll
    for (int pair = 0; pair < 2 * kKeyGroups; ++pair) {
      float score = scores_[pair / 2][pair % 2];
#pragma unroll
      for (int distance = 4; distance < kLanes; distance *= 2)
        score += __shfl_xor_sync(kAllLanes, score, distance);
      own = lane() / 4 == pair ? score : own;
    }
    return __shfl_sync(kAllLanes, own, 4 * (lane() / 8 * 2 + lane() % 2) + lane() % 8 / 2);
  }

 private:
  Packed octets_[kKeyGroups][kOctets];
  float scales_[kKeyGroups][2];
  float scores_[kKeyGroups][2] = {};
};

template <class T, class Stored>
__global__ void __launch_bounds__(kThreads, 3) score_by_mma(const __grid_constant__ Wave wave) {
  auto* const teams = reinterpret_cast<TeamQueries*>(shared_memory());
  const Share share(wave, kThreads);
  if (share.begin >= share.query.visible) return;
  load_queries<T>(wave, share.token, teams);
  __syncthreads();
  const Source& part = wave.operands.keys[0][0];
  for (int first = share.begin + kBlockKeys * warp(); first < share.query.visible;
       first += share.stride) {
    const int position = first + lane();
    const int64_t slot = wave.keys_of.slot_of(share.query, position);
    Keys<T, Stored> keys(part, slot);
#pragma unroll 1
    for (int head = 0; head < wave.operands.heads; head += kTeamHeads)
      keys.add_heads(teams[head / kTeamHeads], wave.operands.heads - head, part.width);
    const float score = keys.score();
    if (position < share.query.visible) wave.set_score(share.token, position, slot, score);
  }
}

template <class T>
auto kernel_for(bool is_fp8) {
  return is_fp8 ? score_by_mma<T, Fp8E4M3> : score_by_mma<T, T>;
}

}  // namespace

void score_keys(const Wave& wave, const Queue& queue) {
  const DType type = wave.operands.queries[0].type;
  const Source& keys = wave.operands.keys[0][0];
  const bool is_fp8 = keys.type == DType::fp8_e4m3fn;
  const int64_t blocks = int64_t{wave.tokens} * wave.blocks_of_token;
  // Tensor cores take only operands that they hold exactly.
  if (type == DType::fp32 || (keys.type != type && !is_fp8) || keys.width > kMostDepth ||
      wave.operands.heads > kMostHeads) {
    return launch(queue, score_in_fp32, {blocks, kThreads, sizeof(PlainShared)}, wave);
  }
  launch(queue,
         type == DType::fp16 ? kernel_for<__half>(is_fp8) : kernel_for<__nv_bfloat16>(is_fp8),
         {blocks, kThreads, ceil_div(wave.operands.heads, kTeamHeads) * sizeof(TeamQueries)}, wave);
}

}  // namespace latentops::cuda
