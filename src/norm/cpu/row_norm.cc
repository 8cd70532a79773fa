#include "cpu/parallel.h"
#include "norm/cpu/kernels.h"
#include "norm/norm.h"
#include "rows/cpu/float_rows.h"

namespace latentops::cpu {
namespace {

struct RowNormPlan {
  RowNormPlan(const Norm& given, int threads, Arena& arena)
      : norm(given),
        sets(given),
        // An activation takes about as long again as the memory does.
        workers(workers_for(
            sets.rows,
            sets.width * (given.activation == Activation::none ? size_of(given.x.dtype) : 8),
            threads)),
        weight(arena.take<float>(padded_width(sets.width))),
        bias(arena.take<float>(padded_width(sets.width))) {}

  const Norm& norm;
  NormSets sets;
  int workers;
  float* weight;
  float* bias;
};

struct RowNormWorker {
  RowNormWorker(const RowNormPlan& plan, Arena& arena)
      : group(static_cast<int>(std::min<int64_t>(kRowGroup, plan.sets.rows))),
        buffer(arena.take<float>(group * padded_width(plan.sets.width))),
        x(plan.norm.x, group, arena),
        residual(plan.norm.residual, group, arena) {}

  int group;
  float* buffer;
  DenseRows x;
  DenseRows residual;
};

}  // namespace

size_t row_norm_workspace(const Norm& norm, int threads) {
  if (norm.x.elements() == 0) return 0;
  Arena arena;
  const RowNormPlan plan(norm, threads, arena);
  return arena.size() + plan.workers * bytes_of<RowNormWorker>(plan);
}

void row_norm(const Norm& norm, const Context& context) {
  if (norm.x.elements() == 0) return;
  Arena arena(context.workspace);
  const RowNormPlan plan(norm, context.threads, arena);
  fill_padded(norm.weight, 1, plan.sets.width, plan.weight);
  fill_padded(norm.bias, 0, plan.sets.width, plan.bias);
  const auto kernel = kernels_for<NormKernels>().rows(norm.x.dtype, norm.activation);
  const bool adds = static_cast<bool>(norm.sum);
  parallel_with<RowNormWorker>(
      plan, arena, context, plan.workers, plan.sets.rows,
      [&](const RowNormWorker& own, int64_t begin, int64_t end) {
        RowNormJob job{.width = plan.sets.width,
                       .weight = plan.weight,
                       .bias = plan.bias,
                       .centres = norm.centres,
                       .epsilon = norm.epsilon,
                       .streams = output_mode(norm.out) == StoreMode::stream,
                       .buffer = own.buffer};
        RowWalk<4> walk(
            {&norm.x, &norm.out, adds ? &norm.residual : &norm.x, adds ? &norm.sum : &norm.x},
            begin);
        for (; begin < end; begin += job.count, walk.advance(job.count)) {
          job.count = static_cast<int>(std::min({int64_t{kRowGroup}, walk.run(), end - begin}));
          job.x = own.x.read(walk.row(0), walk.stride(0), job.count);
          job.out = {walk.row(1), walk.stride(1)};
          if (adds) {
            job.residual = own.residual.read(walk.row(2), walk.stride(2), job.count);
            job.sum = {walk.row(3), walk.stride(3)};
          }
          kernel(job);
        }
        kernels_for<RowKernels>().fence();
      });
}

}  // namespace latentops::cpu
