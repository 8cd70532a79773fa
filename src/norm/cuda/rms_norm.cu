#include "cuda/team.h"
#include "norm/norm.h"
#include "rows/cuda/rms_norm.h"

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

void rms_norm(const Norm& norm, Queue& queue) {
  const Job job{row_count(norm.x),
                {norm.weight, norm.epsilon},
                {norm.x, norm.x.shape},
                {norm.out, norm.x.shape}};
  launch_teams(queue, normalise_rows<HalfWarp>, normalise_rows<BlockTeam>, job.rows, job.x.width,
               job);
}

}  // namespace latentops::cuda
