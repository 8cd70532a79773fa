#include "ops/rope/op.h"
#include "rows/cpu/row_map.h"

namespace latentops::ops::rope {

using cpu::RowMap;

namespace {

RowMap<3> map_of(const Args& args, const Tensor& positions, int threads) {
  return {{&args.x, &args.cos, &args.sin}, args.out, threads, positions ? &positions : nullptr};
}

}  // namespace

size_t cpu_workspace(const Args& args, const Context& context) {
  return map_of(args, positions_as_rows(args), context.threads).workspace_size();
}

void run_on_cpu(const Args& args, const Context& context) {
  const Tensor positions = positions_as_rows(args);
  const RowMap<3> map = map_of(args, positions, context.threads);
  const cpu::RotateRows rotate = cpu::kernels_for<cpu::RowKernels>().rotate(
      args.x.dtype, args.cos.dtype, args.sin.dtype, args.rope);
  const cpu::StoreRows store = map.store_from(DType::fp32, false);
  map.run(context, Arena(context.workspace), [&](RowMap<3>::Batch& batch) {
    const auto& [x, cos, sin] = batch.inputs;
    const cpu::RotateJob job{.x = x,
                             .cos = cos,
                             .sin = sin,
                             .width = map.width(),
                             .part = map.width(),
                             .out = batch.buffer,
                             .out_pitch = map.width()};
    batch.store.x = cpu::fp32_rows(batch.buffer, map.width());
    cpu::for_each_group(batch.count, [&](int first, int count) {
      rotate(job, first, count);
      store(batch.store, first, count);
    });
  });
}

}  // namespace latentops::ops::rope
