#include "cpu/parallel.h"
#include "norm/cpu/kernels.h"
#include "norm/norm.h"
#include "rows/cpu/float_rows.h"

namespace latentops::cpu {
namespace {

struct LayerNormPlan {
  LayerNormPlan(const Norm& given, int threads, Arena& arena)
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

struct LayerNormWorker {
  LayerNormWorker(const LayerNormPlan& plan, Arena& arena)
      : group(static_cast<int>(std::min<int64_t>(kRowGroup, plan.sets.rows))),
        buffer(arena.take<float>(group * padded_width(plan.sets.width))),
        x(plan.norm.x, group, arena) {}

  int group;
  float* buffer;
  DenseRows x;
};

}  // namespace

size_t layer_norm_workspace(const Norm& norm, int threads) {
  if (norm.x.elements() == 0) return 0;
  Arena arena;
  const LayerNormPlan plan(norm, threads, arena);
  return arena.size() + plan.workers * bytes_of<LayerNormWorker>(plan);
}

void layer_norm(const Norm& norm, const Context& context) {
  if (norm.x.elements() == 0) return;
  Arena arena(context.workspace);
  const LayerNormPlan plan(norm, context.threads, arena);
  fill_padded(norm.weight, 1, plan.sets.width, plan.weight);
  fill_padded(norm.bias, 0, plan.sets.width, plan.bias);
  const auto kernel = kernels_for<NormKernels>().layer_norm(norm.x.dtype, norm.activation);
  parallel_with<LayerNormWorker>(
      plan, arena, context, plan.workers, plan.sets.rows,
      [&](const LayerNormWorker& own, int64_t begin, int64_t end) {
        LayerNormJob job{.type = norm.x.dtype,
                         .width = plan.sets.width,
                         .weight = plan.weight,
                         .bias = plan.bias,
                         .epsilon = norm.epsilon,
                         .streams = output_mode(norm.out) == StoreMode::stream,
                         .buffer = own.buffer};
        RowWalk<2> walk({&norm.x, &norm.out}, begin);
        for (; begin < end; begin += job.count, walk.advance(job.count)) {
          job.count = static_cast<int>(std::min({int64_t{kRowGroup}, walk.run(), end - begin}));
          job.x = own.x.read(walk.row(0), walk.stride(0), job.count);
          job.out = {walk.row(1), walk.stride(1)};
          kernel(job);
        }
        kernels_for<RowKernels>().fence();
      });
}

}  // namespace latentops::cpu
