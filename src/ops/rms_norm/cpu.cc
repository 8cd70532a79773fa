#include "cpu/row_map.h"
#include "ops/rms_norm/op.h"

namespace latentops::ops::rms_norm {

using cpu::RowMap;

size_t cpu_workspace(const Args& args, const Context& context) {
  const RowMap<1> map({&args.x}, args.out, context.threads);
  Arena arena;
  arena.take<float>(map.width());
  return arena.size() + map.workspace_size();
}

void run_on_cpu(const Args& args, const Context& context) {
  const RowMap<1> map({&args.x}, args.out, context.threads);
  const cpu::StoreRows store = map.store_from(args.x.dtype, true);
  Arena arena(context.workspace);
  auto* gamma = arena.take<float>(map.width());
  cpu::fill_table(args.gamma, map.width(), gamma);
  map.run(context, arena, [&](RowMap<1>::Batch& batch) {
    batch.store.x = batch.inputs[0];
    batch.store.gamma = gamma;
    batch.store.epsilon = args.epsilon;
    cpu::for_each_group(batch.count,
                        [&](int first, int count) { store(batch.store, first, count); });
  });
}

}  // namespace latentops::ops::rms_norm
