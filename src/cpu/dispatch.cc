// Each family of kernels, for the active instruction set.
#include "cpu/codec.h"
#include "cpu/rows.h"
#include "cpu/tiles.h"
#include "cpu/values.h"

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

const ValueKernels& value_kernels() {
  return pick_among<LATENTOPS_BUILT_ISAS>(
      active_isa(), []<Isa kIsa>() -> auto& { return value_kernels_for<kIsa>(); });
}

const CodecKernels& codec_kernels(Isa isa) {
  return pick_among<LATENTOPS_BUILT_ISAS>(
      isa, []<Isa kIsa>() -> auto& { return codec_kernels_for<kIsa>(); });
}

const TileKernels& tile_kernels(bool may_round_to_bf16) {
  return pick_among<LATENTOPS_BUILT_ISAS>(
      active_isa(), [&]<Isa kIsa>() -> auto& { return tile_kernels_for<kIsa>(may_round_to_bf16); });
}

}  // namespace latentops::cpu
