// A thread for each octet of the result.
#include "cuda/launch.h"
#include "ops/rope/angle_rows.h"
#include "ops/rope/op.h"
#include "rows/cuda/rotation.h"
#include "rows/cuda/rows.h"

namespace latentops::cuda {
namespace {

constexpr int kThreads = 256;

struct Job {
  int64_t octets;
  int64_t octets_of_row;
  Rotation rotation;
  TensorRows x, cos, sin, out;
  AngleRows angles;
};

__global__ void __launch_bounds__(kThreads, 1) rotate_rows(const __grid_constant__ Job job) {
  if (thread_of_grid() >= job.octets) return;
  const Division place = divide(thread_of_grid(), job.octets_of_row);
  const int64_t row = place.quotient;
  const int column = kOctet * static_cast<int>(place.remainder);
  const std::byte* const x = job.x.starts.at(row);
  const int64_t angles = job.angles.of(row);
  if (angles < 0) return job.out.store(job.out.starts.at(row), column, Octet{});
  const auto cos = [&] { return job.cos.load(job.cos.starts.at(angles), column); };
  const auto sin = [&] { return job.sin.load(job.sin.starts.at(angles), column); };
  job.out.store(job.out.starts.at(row), column,
                job.rotation.apply(column, [&](int at) { return job.x.load(x, at); }, cos, sin));
}

}  // namespace
}  // namespace latentops::cuda

void latentops::ops::rope::run_on_cuda(const Args& args, cuda::Queue& queue) {
  using namespace cuda;
  const Dims& shape = args.x.shape;
  const TensorRows x(args.x, shape);
  const int64_t octets_of_row = ceil_div(x.width, kOctet);
  const Job job{row_count(args.x) * octets_of_row,
                octets_of_row,
                {args.rope, x.width, x.width},
                x,
                AngleRows::rows(args, args.cos),
                AngleRows::rows(args, args.sin),
                {args.out, shape},
                {args, queue}};
  launch(queue, rotate_rows, {ceil_div(job.octets, kThreads), kThreads}, job);
}
