#include "cache/cuda/norm.h"
#include "cuda/team.h"
#include "ops/rms_norm/op.h"

namespace latentops::cuda {
namespace {

struct Job {
  int64_t rows;
  RmsNorm norm;
  TensorRows x;
  TensorRows out;
};

template <class Team>
__global__ void __launch_bounds__(BlockTeam::kSize, 3)
    normalise_rows(const __grid_constant__ Job job) {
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
  launch_teams(queue, normalise_rows<HalfWarp>, normalise_rows<BlockTeam>, job.rows, job.x.width,
               job);
}
