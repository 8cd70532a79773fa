// RMSNorm, with or without a residual, on the row kernel that the fused write uses.
#include "norm/cpu/kernels.h"
#include "norm/norm.h"
#include "rows/cpu/row_map.h"

namespace latentops::cpu {
namespace {

RowMap<1> plain_map(const Norm& norm, int threads) { return {{&norm.x}, norm.out, threads}; }

// The sum has a dense last axis, so the map gives its own rows, which the kernel then fills. While
// a workspace is being sized it may be absent.
RowMap<3> adding_map(const Norm& norm, const Tensor& sum, int threads) {
  return {{&norm.x, &norm.residual, &sum}, norm.out, threads};
}

// Calls normalise(batch, store) for each batch, whose store job has its weights.
template <size_t kInputs, class Normalise>
void map_with_gamma(const RowMap<kInputs>& map, DType from, const Norm& norm,
                    const Context& context, Normalise normalise) {
  const StoreRows store = map.store_from(from, true);
  Arena arena(context.workspace);
  auto* gamma = arena.take<float>(map.width());
  fill_table(norm.weight, map.width(), gamma);
  map.run(context, arena, [&](typename RowMap<kInputs>::Batch& batch) {
    batch.store.gamma = gamma;
    batch.store.epsilon = norm.epsilon;
    normalise(batch, store);
  });
}

void add_and_normalise(const Norm& norm, const Context& context) {
  const RowMap<3> map = adding_map(norm, norm.sum, context.threads);
  const NormKernel<AddJob> add = kernels_for<NormKernels>().add(norm.x.dtype);
  map_with_gamma(map, DType::fp32, norm, context, [&](RowMap<3>::Batch& batch, StoreRows store) {
    const auto& [x, residual, sum] = batch.inputs;
    AddJob job{x, residual,   {const_cast<std::byte*>(sum.data), sum.stride}, batch.buffer, 0,
               0, map.width()};
    batch.store.x = norm.x.dtype == DType::fp32 ? Rows{sum.data, sum.stride}
                                                : fp32_rows(batch.buffer, map.width());
    for_each_group(batch.count, [&](int first, int count) {
      job.first = first;
      job.count = count;
      add(job);
      store(batch.store, first, count);
    });
  });
}

}  // namespace

size_t rms_norm_workspace(const Norm& norm, int threads) {
  const RowMap<1> plain = plain_map(norm, threads);
  Arena arena;
  arena.take<float>(plain.width());
  return arena.size() + (norm.residual ? adding_map(norm, norm.x, threads).workspace_size()
                                       : plain.workspace_size());
}

void rms_norm(const Norm& norm, const Context& context) {
  if (norm.residual) return add_and_normalise(norm, context);
  map_with_gamma(plain_map(norm, context.threads), norm.x.dtype, norm, context,
                 [](RowMap<1>::Batch& batch, StoreRows store) {
                   batch.store.x = batch.inputs[0];
                   for_each_group(batch.count,
                                  [&](int first, int count) { store(batch.store, first, count); });
                 });
}

}  // namespace latentops::cpu
