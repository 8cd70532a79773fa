// Each family of kernels, for the active instruction set.
#include "cpu/codec.h"
#include "cpu/rows.h"
#include "cpu/tiles.h"

namespace latentops::cpu {

const RowKernels& row_kernels() {
  return visit_isa([](auto isa) -> const RowKernels& { return row_kernels_for<isa.value>(); });
}

const CodecKernels& codec_kernels() {
  return visit_isa([](auto isa) -> const CodecKernels& { return codec_kernels_for<isa.value>(); });
}

const TileKernels& tile_kernels(bool may_round_to_bf16) {
  return visit_isa([&](auto isa) -> const TileKernels& {
    return tile_kernels_for<isa.value>(may_round_to_bf16);
  });
}

}  // namespace latentops::cpu
