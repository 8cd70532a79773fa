#include "cpu/codec.h"
#include "cpu/codec/decode.h"
#include "cpu/codec/store_tiles.h"

namespace latentops::cpu {

template <>
const CodecKernels& codec_kernels_for<Isa::LATENTOPS_ISA_NAME>() {
  namespace isa = LATENTOPS_ISA_NAME;
  static constexpr CodecKernels kKernels = {.decode = isa::pick_decode,
                                            .store_tiles = isa::pick_store_tiles};
  return kKernels;
}

}  // namespace latentops::cpu
