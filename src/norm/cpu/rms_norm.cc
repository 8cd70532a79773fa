#include "norm/norm.h"
#include "rows/cpu/row_map.h"

namespace latentops::cpu {

size_t rms_norm_workspace(const Norm& norm, int threads) {
  const RowMap<1> map({&norm.x}, norm.out, threads);
  Arena arena;
  arena.take<float>(map.width());
  return arena.size() + map.workspace_size();
}

void rms_norm(const Norm& norm, const Context& context) {
  const RowMap<1> map({&norm.x}, norm.out, context.threads);
  const StoreRows store = map.store_from(norm.x.dtype, true);
  Arena arena(context.workspace);
  auto* gamma = arena.take<float>(map.width());
  fill_table(norm.weight, map.width(), gamma);
  map.run(context, arena, [&](RowMap<1>::Batch& batch) {
    batch.store.x = batch.inputs[0];
    batch.store.gamma = gamma;
    batch.store.epsilon = norm.epsilon;
    for_each_group(batch.count, [&](int first, int count) { store(batch.store, first, count); });
  });
}

}  // namespace latentops::cpu
