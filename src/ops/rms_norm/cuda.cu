#include <cub/block/block_reduce.cuh>

#include "cache/cuda/norm.h"
#include "cuda/launch.h"
#include "ops/rms_norm/op.h"

namespace latentops::cuda {
namespace {

constexpr int kThreads = 256;
// Half a warp takes a row up to this width, and a block a wider one.
constexpr int kWidestForHalfAWarp = 1024;

struct BlockTeam {
  static constexpr int kSize = kThreads;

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

struct Job {
  int64_t rows;
  Norm norm;
  TensorRows x;
  TensorRows out;
};

template <class Team>
__global__ void __launch_bounds__(kThreads, 3) normalise_rows(const __grid_constant__ Job job) {
  const int64_t row = thread_of_grid() / Team::kSize;
  if (row >= job.rows) return;
  const std::byte* const x = job.x.starts.at(row);
  std::byte* const out = job.out.starts.at(row);
  constexpr int kStep = kOctet * Team::kSize;
  const int first = kOctet * Team::member();
  for (int column = first + kStep; column < job.x.width; column += kStep)
    job.x.prefetch_octet(x, column);
  const Factors factors = job.norm.measure<Team>(job.x, x);
  for (int column = first; column < job.x.width; column += kStep)
    job.out.store(out, column, job.norm.apply(job.x.load(x, column), column, factors));
}

}  // namespace
}  // namespace latentops::cuda

void latentops::ops::rms_norm::run_on_cuda(const Args& args, cuda::Queue& queue) {
  using namespace cuda;
  const Job job{row_count(args.x),
                {args.gamma, args.epsilon},
                {args.x, args.x.shape},
                {args.out, args.x.shape}};
  if (job.x.width > kWidestForHalfAWarp) {
    launch(queue, normalise_rows<BlockTeam>,
           {job.rows, kThreads, sizeof(BlockTeam::Shared<double>)}, job);
  } else {
    launch(queue, normalise_rows<HalfWarp>,
           {ceil_div(job.rows, kThreads / HalfWarp::kSize), kThreads}, job);
  }
}
