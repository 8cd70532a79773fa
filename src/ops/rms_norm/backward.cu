// A warp takes a row, and keeps its 1 / rms. gamma's gradient is then summed over strips of rows,
// and the strips in order, so that its bits repeat. Sums are in float64, where no square overflows.
#include "cache/cuda/rows.h"
#include "cuda/launch.h"
#include "ops/rms_norm/op.h"

namespace latentops::cuda {
namespace {

constexpr int kThreads = 256;

struct Scratch {
  Scratch(const Tensor& x, Arena& arena)
      : rows(row_count(x)),
        strips(std::min<int64_t>(ceil_div(rows, 32), 256)),
        factors(arena.take<double>(rows)),
        sums(arena.take<double>(strips * x.shape[-1])) {}

  int64_t rows;
  int64_t strips;
  double* factors;
  double* sums;
};

struct Job {
  Scratch scratch;
  double epsilon;
  TensorRows x, gamma, grad, for_x, for_gamma;
};

__global__ void __launch_bounds__(kThreads, 1)
    norm_gradient_of_rows(const __grid_constant__ Job job) {
  const int64_t row = thread_of_grid() / kLanes;
  if (row >= job.scratch.rows) return;
  const std::byte* const x = job.x.starts.at(row);
  const std::byte* const grad = job.grad.starts.at(row);
  const auto weighted = [&](int column) {
    return job.grad.load(grad, column) * job.gamma.load(job.gamma.starts.at(0), column);
  };
  double squares = 0;
  double products = 0;
  for (int column = kOctet * lane(); column < job.x.width; column += kOctet * kLanes) {
    const Octet values = job.x.load(x, column);
    const Octet t = weighted(column);
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      squares += double{values[i]} * values[i];
      products += double{values[i]} * t[i];
    }
  }
  const double r = 1 / sqrt(sum_of_lanes(squares) / job.x.width + job.epsilon);
  const double pull = sum_of_lanes(products) / job.x.width * r * r;
  if (lane() == 0) job.scratch.factors[row] = r;
  for (int column = kOctet * lane(); job.for_x && column < job.x.width; column += kOctet * kLanes) {
    const Octet values = job.x.load(x, column);
    const Octet t = weighted(column);
    job.for_x.store(job.for_x.starts.at(row), column, Octet::of([&](int i) {
                      return static_cast<float>((t[i] - values[i] * pull) * r);
                    }));
  }
}

__global__ void __launch_bounds__(kThreads, 1) sum_strips(const __grid_constant__ Job job) {
  if (thread_of_grid() >= job.scratch.strips * job.x.width) return;
  const Division place = divide(thread_of_grid(), job.x.width);
  const auto column = static_cast<int>(place.remainder);
  double sum = 0;
  for (int64_t row = place.quotient; row < job.scratch.rows; row += job.scratch.strips)
    sum += job.x.value(job.x.starts.at(row), column) * job.scratch.factors[row] *
           job.grad.value(job.grad.starts.at(row), column);
  job.scratch.sums[thread_of_grid()] = sum;
}

__global__ void __launch_bounds__(kThreads, 1) fold_strips(const __grid_constant__ Job job) {
  if (thread_of_grid() >= job.x.width) return;
  double sum = 0;
  for (int64_t strip = 0; strip < job.scratch.strips; ++strip)
    sum += job.scratch.sums[strip * job.x.width + thread_of_grid()];
  job.for_gamma.set_value(job.for_gamma.starts.at(0), static_cast<int>(thread_of_grid()),
                          static_cast<float>(sum));
}

}  // namespace
}  // namespace latentops::cuda

size_t latentops::ops::rms_norm::backward_cuda_workspace(const Args& args) {
  Arena arena;
  const cuda::Scratch scratch(args.x, arena);
  return arena.size();
}

void latentops::ops::rms_norm::backward_on_cuda(const Args& args, const Args& grad,
                                                cuda::Queue& queue) {
  using namespace cuda;
  Arena arena = queue.workspace(backward_cuda_workspace(args));
  const auto rows = [](const Tensor& tensor) {
    return tensor ? TensorRows(tensor, tensor.shape) : TensorRows();
  };
  const Job job{{args.x, arena}, args.epsilon, rows(args.x),    rows(args.gamma),
                rows(grad.out),  rows(grad.x), rows(grad.gamma)};
  const auto run = [&](auto kernel, int64_t threads) {
    launch(queue, kernel, {ceil_div(threads, kThreads), kThreads}, job);
  };
  run(norm_gradient_of_rows, job.scratch.rows * kLanes);
  if (!grad.gamma) return;
  run(sum_strips, job.scratch.strips * job.x.width);
  run(fold_strips, job.x.width);
}
