// Each family of kernels, for the active instruction set.
#include "cpu/codec.h"
#include "cpu/norms.h"
#include "cpu/rows.h"
#include "cpu/tiles.h"
#include "cpu/values.h"
#include "cpu/winograd.h"

namespace latentops::cpu {
namespace {

template <Isa kFirst, Isa... kRest, class Pick>
const auto& pick_among(Isa isa, Pick pick) {
  if constexpr (sizeof...(kRest) > 0) {
    if (isa != kFirst) return pick_among<kRest...>(isa, pick);
  }
  return pick.template operator()<kFirst>();
}

}  // namespace

const RowKernels& row_kernels() {
  return pick_among<LATENTOPS_BUILT_ISAS>(
      active_isa(), []<Isa kIsa>() -> auto& { return row_kernels_for<kIsa>(); });
}

MapValues map_kernel(Formula formula, DType type) {
  return pick_among<LATENTOPS_BUILT_ISAS>(
      active_isa(), []<Isa kIsa>() -> auto& { return map_kernel_for<kIsa>; })(formula, type);
}

const NormKernels& norm_kernels() {
  return pick_among<LATENTOPS_BUILT_ISAS>(
      active_isa(), []<Isa kIsa>() -> auto& { return norm_kernels_for<kIsa>(); });
}

const WinogradKernels& winograd_kernels(Isa isa) {
  return pick_among<LATENTOPS_BUILT_ISAS>(
      isa, []<Isa kIsa>() -> auto& { return winograd_kernels_for<kIsa>(); });
}

const CodecKernels& codec_kernels(Isa isa) {
  return pick_among<LATENTOPS_BUILT_ISAS>(
      isa, []<Isa kIsa>() -> auto& { return codec_kernels_for<kIsa>(); });
}

const TileKernels& tile_kernels(bool may_round_to_bf16, Isa isa) {
  // CPUs with AMX run the vector bf16 dot slower than the fp32 multiply-adds that it replaces.
  const bool in_bf16 = may_round_to_bf16 && !has_matrix_unit();
  return pick_among<LATENTOPS_BUILT_ISAS>(
      isa, [&]<Isa kIsa>() -> auto& { return tile_kernels_for<kIsa>(in_bf16); });
}

}  // namespace latentops::cpu
