// A thread for each pair of a gradient.
#include "cuda/launch.h"
#include "ops/rope/angle_rows.h"
#include "ops/rope/op.h"
#include "rows/cuda/rows.h"

namespace latentops::cuda {
namespace {

constexpr int kThreads = 256;

// `first` and `second` are cos and sin, or for an angle's gradient x alone.
struct Job {
  int64_t pairs;
  RopeStyle style;
  TensorRows out, grad, first, second{};
  AngleRows angles;
  int64_t repeats = 0;
  bool is_sin = false;
};

struct Place {
  __device__ explicit Place(const Job& job) {
    const Division split = divide(thread_of_grid(), job.out.width / 2);
    const ops::rope::Pair pair =
        ops::rope::pair_of(job.style, 0, split.remainder, job.out.width / 2);
    row = split.quotient;
    a = static_cast<int>(pair.a), b = static_cast<int>(pair.b);
    p = static_cast<int>(pair.p), q = static_cast<int>(pair.q);
  }

  int64_t row;
  int a, b, p, q;
};

__global__ void __launch_bounds__(kThreads, 1) turn_back(const __grid_constant__ Job job) {
  if (thread_of_grid() >= job.pairs) return;
  const Place at(job);
  std::byte* const out = job.out.starts.at(at.row);
  const int64_t angles = job.angles.of(at.row);
  if (angles < 0) {
    job.out.set_value(out, at.a, 0);
    job.out.set_value(out, at.b, 0);
    return;
  }
  const auto both = [&](const TensorRows& rows, int64_t number) {
    const std::byte* const row = rows.starts.at(number);
    return make_float2(rows.value(row, at.p), rows.value(row, at.q));
  };
  const float2 g = both(job.grad, at.row);
  const float2 cos = both(job.first, angles);
  const float2 sin = both(job.second, angles);
  job.out.set_value(out, at.a, fmaf(g.x, cos.x, g.y * sin.y));
  job.out.set_value(out, at.b, fmaf(g.y, cos.y, -g.x * sin.x));
}

__global__ void __launch_bounds__(kThreads, 1) sum_for_angles(const __grid_constant__ Job job) {
  if (thread_of_grid() >= job.pairs) return;
  const Place at(job);
  double at_p = 0;
  double at_q = 0;
  job.angles.for_each_run(at.row, [&](int64_t run) {
    for (int64_t row = run * job.repeats; row < (run + 1) * job.repeats; ++row) {
      const std::byte* const x = job.first.starts.at(row);
      const std::byte* const g = job.grad.starts.at(row);
      const double a = job.first.value(x, at.a);
      const double b = job.first.value(x, at.b);
      at_p += job.grad.value(g, at.p) * (job.is_sin ? -b : a);
      at_q += job.grad.value(g, at.q) * (job.is_sin ? a : b);
    }
  });
  std::byte* const out = job.out.starts.at(at.row);
  job.out.set_value(out, at.p, static_cast<float>(at_p));
  job.out.set_value(out, at.q, static_cast<float>(at_q));
}

}  // namespace
}  // namespace latentops::cuda

void latentops::ops::rope::backward_on_cuda(const Args& args, const Args& grad,
                                            cuda::Queue& queue) {
  using namespace cuda;
  const auto run = [&](auto kernel, const Job& job) {
    launch(queue, kernel, {ceil_div(job.pairs, kThreads), kThreads}, job);
  };
  const Dims& shape = args.x.shape;
  const AngleRows angles(args, queue);
  if (grad.x)
    run(turn_back, {grad.x.elements() / 2,
                    args.rope,
                    {grad.x, shape},
                    {grad.out, shape},
                    AngleRows::rows(args, args.cos),
                    AngleRows::rows(args, args.sin),
                    angles});
  for (const auto& [out, is_sin, x, g, repeats, positions] : angle_gradients(args, grad))
    run(sum_for_angles, {out.elements() / 2,
                         args.rope,
                         {out, out.shape},
                         {g, g.shape},
                         {x, x.shape},
                         {},
                         angles,
                         repeats,
                         is_sin});
}
