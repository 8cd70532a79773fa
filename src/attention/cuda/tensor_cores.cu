// Attention by mma.sync. A block has one or two teams of four warps, and a team has 16 heads.
//
// Each warp takes every fourth step of the depth, so that its share of the queries stays in
// registers. The team adds up its four tiles of products through shared memory, and each warp then
// finds the same weights. Those are already laid out as an operand, for its quarter of the values.
#include "attention/cuda/staging.h"
#include "cuda/launch.h"

namespace latentops::cuda {
namespace {

constexpr int kWarpsOfTeam = 4;
constexpr int kDepthSteps = kMostDepth / kStep / kWarpsOfTeam;
constexpr int kValueSteps = kBlockColumns / kStep / kWarpsOfTeam;
constexpr int kKeyGroups = kBlockKeys / 8;

// A matrix [16, 8 * kGroups]. Lane l has columns 2 * (l % 4) and the next of each group: in row
// l / 4 as values 0 and 1, and in row l / 4 + 8 as values 2 and 3.
template <int kGroups>
using Matrix = float[kGroups][4];

using Products = float4[kWarpsOfTeam][kKeyGroups][kLanes];

// The padding spreads four rows over all the banks.
struct alignas(16) ResultRow {
  float values[kBlockColumns];
  Softmax softmax;
  float padding[6];
};
static_assert(sizeof(ResultRow) * 2 * kTeamHeads <= 2 * sizeof(Stage));

__device__ int team() { return warp() / kWarpsOfTeam; }
__device__ int member() { return warp() % kWarpsOfTeam; }
__device__ int column_of(int step) { return kStep * (step * kWarpsOfTeam + member()); }

// How many of a width's steps are this warp's.
__device__ int steps_in(int width) {
  return (padded(width) / kStep + kWarpsOfTeam - 1 - member()) / kWarpsOfTeam;
}

struct Sums {
  Softmax softmax[2];
  Matrix<2 * kValueSteps> values = {};
};

template <class T>
class Queries {
 public:
  __device__ Queries(const Operands& operands, const Task& task, Stage& stage)
      : depth_(padded(operands.queries[0].width) + padded(operands.queries[1].width)) {
    constexpr int kSharers = kWarpsOfTeam * kLanes / kTeamHeads;
    const int row = thread() / kSharers;
    const int latent = padded(operands.queries[0].width);
#pragma unroll 1
    for (int column = thread() % kSharers * kOctet; column < depth_; column += kSharers * kOctet) {
      const int segment = column < latent ? 0 : 1;
      store_aligned<2>(stage[row].values + column,
                       pack<T>(operands.query(segment, task.token, task.first_head + row,
                                              column - segment * latent)));
    }
    __syncthreads();
    const uint16_t* const own = stage[team() * kTeamHeads + lane() % 16].values + (lane() & 16) / 2;
#pragma unroll
    for (int step = 0; step < kDepthSteps; ++step)
      fragments_[step] =
          column_of(step) < depth_ ? load_fragments<false>(own + column_of(step)) : Fragments{};
  }

  // This warp's share of queries . keys.
  __device__ void multiply(const Stage& keys, Products& products) const {
    const int steps = steps_in(depth_);
    Matrix<kKeyGroups> sums = {};
#pragma unroll
    for (int step = 0; step < kDepthSteps; ++step) {
      if (step == steps) break;
#pragma unroll
      for (int group = 0; group < kKeyGroups; group += 2) {
        const StagedRow& row = keys[8 * (group + lane() / 16) + lane() % 8];
        const Fragments key = load_fragments<false>(row.values + column_of(step) + (lane() & 8));
        multiply_add<T>(sums[group], fragments_[step], key.pair[0], key.pair[1]);
        multiply_add<T>(sums[group + 1], fragments_[step], key.pair[2], key.pair[3]);
      }
    }
#pragma unroll
    for (int g = 0; g < kKeyGroups; ++g)
      products[member()][g][lane()] = {sums[g][0], sums[g][1], sums[g][2], sums[g][3]};
  }

 private:
  int depth_;
  Fragments fragments_[kDepthSteps];
};

__device__ void add_up_scores(const Products& products, const Stage& keys, float scale,
                              Matrix<kKeyGroups>& scores) {
  const unsigned present = __ballot_sync(kAllLanes, keys[lane()].slot >= 0) >> (lane() % 4 * 2);
#pragma unroll
  for (int g = 0; g < kKeyGroups; ++g) {
    float sums[4] = {};
#pragma unroll
    for (const auto& of_warp : products) {
      const float4 four = of_warp[g][lane()];
      sums[0] += four.x, sums[1] += four.y, sums[2] += four.z, sums[3] += four.w;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i)
      scores[g][i] = (present >> (8 * g + i % 2) & 1) != 0 ? sums[i] * scale : -kInfinity;
  }
}

// Turns scores into weights. A lane's softmax sums its own, until the split ends.
__device__ void softmax_update(Matrix<kKeyGroups>& scores, Sums& split) {
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    Softmax& softmax = split.softmax[i / 2];
    float largest = -kInfinity;
#pragma unroll
    for (const auto& group : scores) largest = fmaxf(largest, fmaxf(group[i], group[i + 1]));
    const float factor = softmax.raise_to(max_of_lanes<4>(largest));
#pragma unroll
    for (auto& group : split.values) group[i] *= factor, group[i + 1] *= factor;
#pragma unroll
    for (auto& group : scores) {
      group[i] = softmax.weight_of(group[i]);
      group[i + 1] = softmax.weight_of(group[i + 1]);
      softmax.sum += group[i] + group[i + 1];
    }
  }
}

template <class T>
__device__ void gemm_pv(const Matrix<kKeyGroups>& weights, const Stage& keys, int width,
                        Sums& split) {
#pragma unroll
  for (int group = 0; group < kKeyGroups; group += 2) {
    const auto& left = weights[group];
    const auto& right = weights[group + 1];
    const Fragments operand{{pack_pair<T>(left[0], left[1]), pack_pair<T>(left[2], left[3]),
                             pack_pair<T>(right[0], right[1]), pack_pair<T>(right[2], right[3])}};
    const uint16_t* const own = keys[8 * group + lane() % 16].values + (lane() & 16) / 2;
#pragma unroll
    for (int g = 0; g < 2 * kValueSteps; g += 2) {
      if (kStep * kWarpsOfTeam * g / 2 >= width) break;  // Columns past it are not stored.
      const Fragments value = load_fragments<true>(own + column_of(g / 2));
      multiply_add<T>(split.values[g], operand, value.pair[0], value.pair[1]);
      multiply_add<T>(split.values[g + 1], operand, value.pair[2], value.pair[3]);
    }
  }
}

__device__ void fold(Sums& split, Sums& total) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Softmax& own = split.softmax[half];
    const Softmax::Shares shares =
        total.softmax[half].fold({own.largest, sum_of_lanes<4>(own.sum)});
#pragma unroll
    for (int g = 0; g < 2 * kValueSteps; ++g) {
#pragma unroll
      for (int i = 2 * half; i < 2 * half + 2; ++i)
        total.values[g][i] = shares.mix(total.values[g][i], split.values[g][i]);
    }
  }
  split = {};
}

// By way of shared memory, where fragments become octets.
__device__ void store(const AttentionJob& job, const Task& task, const Sums& total) {
  auto* const rows = reinterpret_cast<ResultRow*>(shared_memory());
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    ResultRow& row = rows[team() * kTeamHeads + lane() / 4 + 4 * i];
#pragma unroll
    for (int g = 0; g < 2 * kValueSteps; ++g) {
      *reinterpret_cast<float2*>(&row.values[column_of(g / 2) + g % 2 * 8 + lane() % 4 * 2]) = {
          total.values[g][i], total.values[g][i + 1]};
    }
    if (member() == 0 && lane() % 4 == 0) row.softmax = total.softmax[i / 2];
  }
  __syncthreads();
  constexpr int kOctets = kBlockColumns / kOctet;
#pragma unroll 1
  for (int at = thread(); at < job.heads_of_block * kOctets; at += static_cast<int>(blockDim.x)) {
    const ResultRow& row = rows[at / kOctets];
    const int column = at % kOctets * kOctet;
    job.store(task, task.first_head + at / kOctets, column, row.softmax,
              load_floats(row.values + column));
  }
}

template <class T, bool kConverts>
__global__ void __launch_bounds__(2 * kWarpsOfTeam * kLanes, 1)
    attend_by_mma(const __grid_constant__ AttentionJob job) {
  auto* const stages = reinterpret_cast<Stage*>(shared_memory());
  Products& products = reinterpret_cast<Products*>(stages + 2)[team()];
  const Task task = job.task();
  if (job.is_idle(task)) return;
  Staging<T, kConverts> staging(job, task, stages);
  const Queries<T> queries(job.operands, task, staging.spare());
  Sums split;
  Sums total;
  for (int first = task.begin; first < task.end; first += kBlockKeys) {
    const Stage& keys = staging.arrive(first);
    queries.multiply(keys, products);
    __syncthreads();
    Matrix<kKeyGroups> scores;
    add_up_scores(products, keys, job.scale, scores);
    softmax_update(scores, split);
    gemm_pv<T>(scores, keys, job.out.width, split);
    if (task.ends_a_split(first)) fold(split, total);
  }
  store(job, task, total);
}

bool needs_no_conversion(const Operands& operands) {
  return std::ranges::all_of(operands.keys, [&](const auto& segments) {
    return std::ranges::all_of(segments, [&](const Source& source) {
      return source.width == 0 || (source.type == operands.queries[0].type && can_copy(source));
    });
  });
}

template <class T>
auto kernel_for(const Operands& operands) {
  return needs_no_conversion(operands) ? attend_by_mma<T, false> : attend_by_mma<T, true>;
}

}  // namespace

bool fits_tensor_cores(const Scoring& scoring) {
  const int64_t latent = round_up(scoring.keys[0].width, kStep);
  // Decoded keys need bf16's range. Rounded to fp16, they might overflow where no score does.
  const DType type = scoring.queries[0].type;
  const bool holds_keys =
      type == DType::bf16 ||
      (type == DType::fp16 && std::ranges::all_of(scoring.keys, [](const RowSource& source) {
         return source.width == 0 || source.type == DType::fp16;
       }));
  if (has_byte_scales(scoring)) return false;
  if (scoring.caches() > 1 && !needs_no_conversion(Operands(scoring))) return false;
  return holds_keys && latent <= kBlockColumns && latent + scoring.keys[1].width <= kMostDepth;
}

void attend_on_tensor_cores(const AttentionJob& job, const Queue& queue) {
  // With one team, two blocks just fit in an A100's multiprocessor.
  const int teams = job.heads_of_block / kTeamHeads;
  const Grid grid{job.blocks(), teams * kWarpsOfTeam * kLanes,
                  2 * sizeof(Stage) + teams * sizeof(Products)};
  const bool is_fp16 = job.out.type == DType::fp16;
  launch(queue,
         is_fp16 ? kernel_for<__half>(job.operands) : kernel_for<__nv_bfloat16>(job.operands), grid,
         job);
}

}  // namespace latentops::cuda
