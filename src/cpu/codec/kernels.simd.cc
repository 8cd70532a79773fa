#include "cpu/codec.h"
#include "cpu/codec/decode.h"
#include "cpu/codec/decode_byte_scaled.h"
#include "cpu/codec/quantise.h"

namespace latentops::cpu {

template <>
const CodecKernels& compiled<CodecKernels, Isa::LATENTOPS_ISA_NAME>() {
  namespace isa = LATENTOPS_ISA_NAME;
  static constexpr CodecKernels kKernels = {.decode = isa::pick_decode,
                                            .decode_byte_scaled = isa::pick_decode_byte_scaled,
                                            .quantise_groups = isa::pick_quantise_groups};
  return kKernels;
}

}  // namespace latentops::cpu
