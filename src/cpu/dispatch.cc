// Each family of kernels, for the active instruction set.
#include "cpu/tiles.h"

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

const TileKernels& tile_kernels(bool may_round_to_bf16, Isa isa) {
  // CPUs with AMX run the vector bf16 dot slower than the fp32 multiply-adds that it replaces.
  const bool in_bf16 = may_round_to_bf16 && !has_matrix_unit();
  return pick_among<LATENTOPS_BUILT_ISAS>(
      isa, [&]<Isa kIsa>() -> auto& { return tile_kernels_for<kIsa>(in_bf16); });
}

}  // namespace latentops::cpu
