// The threads that share a row: half a warp, or a whole block.
#pragma once

#include <cub/block/block_reduce.cuh>

#include "cuda/launch.h"
#include "cuda/ptx.h"
#include "cuda/warp.h"
#include "latentops/numbers.h"

namespace latentops::cuda {

struct BlockTeam {
  static constexpr int kSize = 256;

  template <class T>
  struct Shared {
    typename cub::BlockReduce<T, kSize>::TempStorage reduction;
    T total;
  };

  __device__ static int member() { return thread(); }

  template <class T>
  __device__ static T sum(T value) {
    auto& shared = *reinterpret_cast<Shared<T>*>(shared_memory());
    __syncthreads();  // An earlier sum may still be read.
    const T total = cub::BlockReduce<T, kSize>(shared.reduction).Sum(value);
    if (thread() == 0) shared.total = total;
    __syncthreads();
    return shared.total;
  }
};

// Gives each of `count` rows a team: half a warp, or for more than 1,024 values a block.
template <class Job>
void launch_teams(const Queue& queue, void (*by_half_warps)(Job), void (*by_blocks)(Job),
                  int64_t count, int64_t values, const Job& job) {
  constexpr int kThreads = BlockTeam::kSize;
  if (values > 1024)
    return launch(queue, by_blocks, {count, kThreads, sizeof(BlockTeam::Shared<double>)}, job);
  launch(queue, by_half_warps, {ceil_div(count, kThreads / HalfWarp::kSize), kThreads}, job);
}

}  // namespace latentops::cuda
