// The declarations of the kernels for packed weights that each instruction set adds.
#include <array>

#include "weights/cpu/kernels.h"
#include "weights/cpu/simd/decode.h"

#if defined(LATENTOPS_ISA_AVX512_BF16)
#include "weights/cpu/simd/amx.h"
#include "weights/cpu/simd/stream.h"
#elif !defined(LATENTOPS_ISA_NEON_BF16)
#include "weights/cpu/simd/activations.h"
#include "weights/cpu/simd/integer.h"
#include "weights/cpu/simd/stream.h"
#endif

namespace latentops::cpu::LATENTOPS_ISA_NAME {
namespace {

#if defined(LATENTOPS_ISA_NEON_BF16)
constexpr std::span<const weights::IntegerKernel> kIntegerKernels;
#else
constexpr weights::IntegerKernel kIntegerKernels[] = {
#if defined(LATENTOPS_ISA_AVX512_BF16)
    {"amx", kAmx, 12, pick_tile_product},
#else
#if LATENTOPS_VECTOR_BYTES > 16
    {"vnni", kLanes == 16 ? kAvx512Vnni : kAvxVnni, 1, pick_integer_product<VnniDot>},
#elif defined(LATENTOPS_ISA_NEON)
    {"smmla", kNeonI8mm, 4, pick_integer_product<MatrixDot>},
    {"sdot", kNeonDot, 1, pick_integer_product<SignedDot>},
#endif
    {"pairs", 0, 1, pick_integer_product<PairDot>},
#endif
};
#endif

}  // namespace
}  // namespace latentops::cpu::LATENTOPS_ISA_NAME

namespace latentops::cpu {

template <>
const weights::Kernels& compiled<weights::Kernels, Isa::LATENTOPS_ISA_NAME>() {
  namespace isa = LATENTOPS_ISA_NAME;
  static constexpr weights::Kernels kKernels = {
      .integer = isa::kIntegerKernels,
      .decode = isa::pick_panel_decoder<isa::StoringSink>,
#if !defined(LATENTOPS_ISA_NEON_BF16)
      .stream = isa::pick_stream_product,
#endif
#if !defined(LATENTOPS_BF16_PRODUCTS)
      .stream_band = isa::pick_band_product,
      .accumulate_transposed = isa::pick_panel_decoder<isa::AddingSink>,
      .take_lane_sums = isa::take_lane_sums,
      .round = isa::round_blocks,
      .gate = isa::apply_gate,
      .store = isa::store_sums_in,
      .store_patch = isa::store_patch,
      .copy_patch = isa::copy_patch,
      .add_patch = isa::add_patch,
      .activate = isa::activate_sums,
#endif
  };
  return kKernels;
}

}  // namespace latentops::cpu
