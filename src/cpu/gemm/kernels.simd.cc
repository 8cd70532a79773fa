// The declarations of the matrix kernels that each instruction set adds.
#include <array>

#include "cpu/gemm.h"
#include "cpu/gemm/few_rows.h"
#include "cpu/gemm/pack.h"
#include "cpu/gemm/sums.h"
#include "cpu/gemm/vector.h"

#if defined(LATENTOPS_ISA_AVX512_BF16)
#include "cpu/gemm/amx/products.h"
#elif defined(LATENTOPS_ISA_NEON_BF16)
#include "cpu/gemm/mmla.h"
#endif

LATENTOPS_ISA_BEGIN
namespace {

constexpr int kPanelWidth = kPanelVectors * kLanes;
static_assert(kLanes <= gemm::kMaxLanes && gemm::kMaxPanel % kPanelWidth == 0);

// The thresholds between kernels have been timed for avx2 and portable. The others follow from
// those and from counts of instructions.
#if defined(LATENTOPS_ISA_AVX512_BF16)
constexpr std::array<gemm::Kernel, 2> kGemmKernels = {{
    {.name = "amx",
     .needs = kAmxBf16,
     .operand = DType::bf16,
     .mr = kTileRows,
     .nr = kLanes,
     .kr = kTileDepth,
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
    {.name = "bf16 dot",
     .needs = kAvx512Bf16,
     .operand = DType::bf16,
     .mr = kShortest,
     .nr = kLanes,
     .kr = 2,
     .max_n = kPanelWidth,
     .wins_from = 9,
     .tn_input = gemm::TnInput::packed,
     .pack_b = pack_b_in_lanes<Bf16>,
     .pack_a = Interleave<2, 2>::pack,
     .gemm_nt = nt_by_width<OuterProducts, Bf16>,
     .gemm_tn = tn_by_width<OuterProducts, Bf16>,
     .combine = SumsInLanes::combine,
     .unpack = SumsInLanes::unpack,
     .peak_probe = peak_probe<Bf16>},
}};
#elif defined(LATENTOPS_ISA_NEON_BF16)
constexpr std::array<gemm::Kernel, 1> kGemmKernels = {{
    {.name = "bfmmla",
     .needs = kNeonBf16,
     .operand = DType::bf16,
     .mr = kShortest,
     .nr = kLanes,
     .kr = 4,
     .max_n = kPanelWidth,
     .wins_from = 5,
     .tn_input = gemm::TnInput::packed,
     .pack_b = pack_b_in_quads,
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

constexpr std::array<gemm::Kernel, 2> kGemmKernels = {{
    {.name = "vector",
     .mr = kShortest,
     .nr = kLanes,
     .kr = 1,
     .max_n = kPanelWidth,
     .wins_from = kVectorsWinFrom,
     // With 16 lanes, up to 16 rows are one vector. This kernel then does a load for each
     // multiply-add, and needs a decoded copy of A. The few-rows kernel needs neither.
     .wins_from_16_bit = kLanes == 16 ? 17 : kVectorsWinFrom,
     // AVX-512 computes faster than Intel's L2 takes such a copy in and gives it back. On Zen 3,
     // whose L2 keeps up, decoding twice costs 12 to 17%.
     .decodes_in_pieces = kLanes == 16,
     .tn_input = gemm::TnInput::strided,
     .pack_b = pack_b_in_lanes<float>,
     .gemm_nt = nt_by_width<OuterProducts, float>,
     .gemm_tn = tn_by_width<OuterProducts, float>,
     .combine = SumsInLanes::combine,
     .unpack = SumsInLanes::unpack,
     .peak_probe = peak_probe<float>},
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

}  // namespace
LATENTOPS_ISA_END

namespace latentops::cpu {

template <>
const gemm::Kernels& compiled<gemm::Kernels, Isa::LATENTOPS_ISA_NAME>() {
  static constexpr gemm::Kernels kKernels = {LATENTOPS_ISA_NAME::kGemmKernels};
  return kKernels;
}

}  // namespace latentops::cpu
