#include "cpu/float_rows.h"
#include "cpu/parallel.h"
#include "cpu/values.h"
#include "ops/rms_norm/op.h"

namespace latentops::ops::rms_norm {
namespace {

// Each worker sums gamma's gradient over its own rows. Those sums are then added in order.
struct Plan {
  Plan(const Args& args, int threads, Arena& arena)
      : pitch(cpu::padded_width(args.x.shape[-1])),
        workers(cpu::workers_for(row_count(args.x), 2 * pitch * size_of(args.x.dtype), threads)),
        gamma(arena.take<float>(pitch)),
        rows(arena.take<float>(2 * pitch * workers)),
        sums(arena.take<double>(pitch * workers)) {}

  int64_t pitch;
  int workers;
  float* gamma;
  float* rows;
  double* sums;
};

}  // namespace

size_t backward_cpu_workspace(const Args& args, const Context& context) {
  Arena arena;
  const Plan plan(args, context.threads, arena);
  return arena.size();
}

void backward_on_cpu(const Args& args, const Args& grad, const Context& context) {
  const int64_t width = args.x.shape[-1];
  if (width == 0) return;
  Arena arena(context.workspace);
  const Plan plan(args, context.threads, arena);
  cpu::read_padded(args.gamma, static_cast<const std::byte*>(args.gamma.data), plan.gamma);
  std::fill_n(plan.sums, plan.pitch * plan.workers, 0);
  parallel_for(
      context, plan.workers, row_count(args.x), [&](int worker, int64_t begin, int64_t end) {
        float* const x = plan.rows + 2 * plan.pitch * worker;
        const cpu::NormGradientJob job{x,     plan.gamma,   x + plan.pitch,
                                       width, args.epsilon, plan.sums + plan.pitch * worker};
        RowWalk<3> walk({&args.x, &grad.out, grad.x ? &grad.x : &args.x}, begin);
        for (; begin < end; ++begin, walk.advance(1)) {
          cpu::read_padded(args.x, walk.row(0), x);
          cpu::read_padded(grad.out, walk.row(1), job.grad);
          cpu::value_kernels().norm_gradient(job);
          if (grad.x) cpu::write_floats(job.grad, grad.x, walk.row(2));
        }
      });
  for (int64_t d = 0; grad.gamma && d < width; ++d) {
    double total = 0;
    for (int worker = 0; worker < plan.workers; ++worker)
      total += plan.sums[plan.pitch * worker + d];
    write_value(grad.gamma, d, total);
  }
}

}  // namespace latentops::ops::rms_norm
