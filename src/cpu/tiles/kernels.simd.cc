#include "cpu/tiles.h"
#include "cpu/tiles/arrange.h"
#include "cpu/tiles/multiply.h"
#include "cpu/tiles/softmax.h"

namespace latentops::cpu {
namespace {

namespace isa = LATENTOPS_ISA_NAME;

static_assert(isa::kLanes <= kMaxLanes && kMaxPanel % (isa::kPanelVectors * isa::kLanes) == 0);

template <class Operand>
constexpr TileKernels kTileKernels = {
    .isa = Isa::LATENTOPS_ISA_NAME,
    .operand = sizeof(Operand) == 2 ? DType::bf16 : DType::fp32,
    .lanes = isa::kLanes,
    .panel_width = isa::kPanelVectors * isa::kLanes,
    .score = isa::score<Operand>,
    .weigh = isa::weigh<Operand>,
    .accumulate = isa::accumulate<Operand>,
    .interleave = sizeof(Operand) == 2 ? isa::interleave : nullptr,
    .fold = isa::fold_softmax,
    .normalise = isa::normalise,
    .add_rectified = isa::add_rectified,
    .transpose = isa::transpose,
    .spin = isa::spin<Operand>};

}  // namespace

template <>
const TileKernels& tile_kernels_for<Isa::LATENTOPS_ISA_NAME>(
    [[maybe_unused]] bool may_round_to_bf16) {
#if defined(LATENTOPS_BF16_DOT)
  if (may_round_to_bf16) return kTileKernels<Bf16>;
  return tile_kernels_for<isa::kBaseIsa>(false);
#else
  return kTileKernels<float>;
#endif
}

}  // namespace latentops::cpu
