// The declarations of the matrix kernels that each instruction set adds.
#include <algorithm>
#include <array>

#include "cpu/gemm.h"
#include "cpu/gemm/few_rows.h"
#include "cpu/gemm/pack.h"
#include "cpu/gemm/sums.h"
#include "cpu/gemm/vector.h"

#if LATENTOPS_VECTOR_BYTES == 64
#include "cpu/gemm/narrow.h"
#endif
#if defined(LATENTOPS_ISA_AVX512_BF16)
#include "cpu/gemm/amx/products.h"
#include "cpu/gemm/unpacked.h"
#elif defined(LATENTOPS_ISA_NEON_BF16)
#include "cpu/gemm/mmla.h"
#endif

namespace latentops::cpu::LATENTOPS_ISA_NAME {
namespace {

constexpr int kPanelWidth = kPanelVectors * kLanes;
static_assert(kLanes <= gemm::kMaxLanes && gemm::kMaxPanel % kPanelWidth == 0);

// The thresholds between kernels have been timed for avx2, portable and the bf16 dot. The others
// follow from those and from counts of instructions.
#if defined(LATENTOPS_ISA_AVX512_BF16)
constexpr gemm::Kernel kBf16Dot = {.name = "bf16 dot",
                                   .needs = kAvx512Bf16,
                                   .operand = DType::bf16,
                                   .mr = kShortest,
                                   .nr = kLanes,
                                   .kr = 2,
                                   .max_n = kPanelWidth,
                                   .wins_from = kPanelWidth + 1,
                                   .tn_input = gemm::TnInput::packed,
                                   .pack_b = pack_b_in_lanes<Bf16>,
                                   .pack_a = Interleave<2, 2>::pack,
                                   .gemm_nt = nt_by_width<OuterProducts, Bf16>,
                                   .gemm_tn = tn_by_width<OuterProducts, Bf16>,
                                   .combine = SumsInLanes::combine,
                                   .unpack = SumsInLanes::unpack,
                                   .peak_probe = peak_probe<Bf16>};

// kBf16Dot with a gemm_tn that reads A unpacked.
constexpr gemm::Kernel unpacked_bf16_dot() {
  gemm::Kernel kernel = kBf16Dot;
  kernel.name = "unpacked bf16 dot";
  kernel.wins_from = kernel.wins_from_16_bit = kLanes + 1;
  kernel.tn_input = gemm::TnInput::rows;
  kernel.pack_a = nullptr;
  kernel.gemm_tn = UnpackedProduct::tn;
  kernel.combine = SumsInRows::combine;
  kernel.unpack = SumsInRows::unpack;
  return kernel;
}

// The same, with the narrow gemm_nt.
constexpr gemm::Kernel narrow_bf16_dot() {
  gemm::Kernel kernel = unpacked_bf16_dot();
  kernel.name = "narrow bf16 dot";
  kernel.wins_from = kernel.wins_from_16_bit = 9;
  kernel.kr = NarrowProducts<Bf16>::kPairValues;
  kernel.max_n = kLanes;
  kernel.pack_b = NarrowProducts<Bf16>::pack_b;
  kernel.gemm_nt = NarrowProducts<Bf16>::nt;
  return kernel;
}

constexpr std::array<gemm::Kernel, 4> kGemmKernels = {{
    {.name = "amx",
     .needs = kAmx,
     .operand = DType::bf16,
     .is_matrix_unit = true,
     .mr = kTileRows,
     .nr = kLanes,
     .kr = kTileDepth,
     .kc = 1024,
     .max_n = kPanelWidth,
     .wins_from = 9,
     .tn_input = gemm::TnInput::packed,
     .pack_b = pack_b_in_lanes<Bf16>,
     .pack_a = Interleave<2, kTileDepth>::pack,
     .gemm_nt = nt_by_width<AmxProducts, Bf16>,
     .gemm_tn = tn_by_width<AmxProducts, Bf16>,
     .combine = SumsInRows::combine,
     .unpack = SumsInRows::unpack,
     .enter = configure_tiles,
     .leave = release_tiles,
     .peak_probe = amx_peak_probe},
    kBf16Dot,
    unpacked_bf16_dot(),
    narrow_bf16_dot(),
}};
#elif defined(LATENTOPS_ISA_NEON_BF16)
constexpr std::array<gemm::Kernel, 1> kGemmKernels = {{
    {.name = "bfmmla",
     .needs = kNeonBf16,
     .operand = DType::bf16,
     .is_matrix_unit = true,
     .mr = kShortest,
     .nr = kLanes,
     .kr = 4,
     .max_n = kPanelWidth,
     .wins_from = 5,
     .tn_input = gemm::TnInput::packed,
     .pack_b = pack_b_in_quads,
     .reorder_b = pairs_to_quads,
     .pack_a = Interleave<4, 4>::pack,
     .gemm_nt = nt_by_width<MmlaProducts, Bf16>,
     .gemm_tn = tn_by_width<MmlaProducts, Bf16>,
     .combine = SumsInLanes::combine,
     .unpack = SumsInLanes::unpack,
     .peak_probe = mmla_peak_probe},
}};
#else
// The few-rows kernel wastes no lanes, but has a lower rate. On Zen 3 it reaches 85% of the vector
// kernel's with avx2, and 70% with portable.
constexpr int kVectorsWinFrom = kThisIsa == Isa::portable ? 4 : kThisIsa == Isa::neon ? 5 : 13;

#if LATENTOPS_VECTOR_BYTES == 64
constexpr gemm::Kernel narrow_fp32(std::string_view name, Features needs, bool decodes_in_pieces) {
  return {.name = name,
          .needs = needs,
          .mr = kShortest,
          .nr = kLanes,
          .kr = NarrowProducts<float>::kPairValues,
          .max_n = kLanes,
          .wins_from = kVectorsWinFrom,
          // Never: the few-rows kernel widens such an A in registers, where this needs a copy.
          .wins_from_16_bit = kLanes + 1,
          .decodes_in_pieces = decodes_in_pieces,
          .tn_input = gemm::TnInput::strided,
          .pack_b = NarrowProducts<float>::pack_b,
          .gemm_nt = NarrowProducts<float>::nt,
          .gemm_tn = NarrowProducts<float>::tn,
          .combine = SumsInLanes::combine,
          .unpack = SumsInLanes::unpack,
          .peak_probe = peak_probe<float>};
}
#endif

constexpr std::array<gemm::Kernel, kLanes == 16 ? 4 : 2> kGemmKernels = {{
    {.name = "vector",
     .mr = kShortest,
     .nr = kLanes,
     .kr = 1,
     .kc = kLanes == 16 ? 128 : 256,
     .max_n = kPanelWidth,
     .wins_from = kLanes == 16 ? kLanes + 1 : kVectorsWinFrom,
     .tn_input = gemm::TnInput::strided,
     .pack_b = pack_b_in_lanes<float>,
     .gemm_nt = nt_by_width<OuterProducts, float>,
     .gemm_tn = tn_by_width<OuterProducts, float>,
     .combine = SumsInLanes::combine,
     .unpack = SumsInLanes::unpack,
     .peak_probe = peak_probe<float>},
#if LATENTOPS_VECTOR_BYTES == 64
    // Pieces spare Intel's slower L2 a copy of 198 KiB, but are decoded once for each product. That
    // costs Zen 5 a fifth of its speed, so the CPUs that are new enough for bf16 go without.
    narrow_fp32("narrow", kAvx512Bf16, false),
    narrow_fp32("narrow, in pieces", 0, true),
#endif
    {.name = "few rows",
     .widens = true,
     .mr = 4,
     .nr = kLanes,
     .kr = kLanes,
     .max_n = gemm::kMaxPanel,
     .takes_lane_ranges = true,
     .pack_b = pack_b_in_rows,
     .gemm_nt = few_rows_nt,
     .gemm_tn = few_rows_tn,
     .combine = SumsInRows::combine,
     .unpack = SumsInRows::unpack,
     .peak_probe = peak_probe<float>},
}};
#endif

static_assert(std::ranges::all_of(kGemmKernels, [](const gemm::Kernel& kernel) {
  return kernel.kc * size_of(kernel.operand) <= gemm::kMaxKcWords * gemm::kWordBytes;
}));

}  // namespace
}  // namespace latentops::cpu::LATENTOPS_ISA_NAME

namespace latentops::cpu {

template <>
const gemm::Kernels& compiled<gemm::Kernels, Isa::LATENTOPS_ISA_NAME>() {
  static constexpr gemm::Kernels kKernels = {LATENTOPS_ISA_NAME::kGemmKernels};
  return kKernels;
}

}  // namespace latentops::cpu
