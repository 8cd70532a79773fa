#include "ops/lightning_indexer/head_sum.h"

#include "cpu/simd/simd.h"

LATENTOPS_ISA_BEGIN
namespace {

template <int... kLane>
LATENTOPS_INLINE Ints lane_numbers(std::integer_sequence<int, kLane...> /*lanes*/) {
  return Ints{kLane...};
}

void add_heads(gemm::Panel scores, int heads, int keys, const float* scales, const float* weights,
               float* totals) {
  for (int key = 0; key < keys; key += 4) {
    Vec sum[4] = {};
    for (int lane = 0; lane < scores.width; lane += kLanes) {
      const Vec weight = load(weights + lane);
      // A spare lane may hold NaN, which its weight of 0 would not hide.
      const Ints is_used = lane_numbers(kEachLane) < heads - lane;
#pragma GCC unroll 4
      for (int r = 0; r < 4; ++r) {
        const Vec score = load(scores.row(key + r) + lane) * scales[key + r];
        sum[r] = fma(Vec(Ints(larger(Vec{}, score)) & is_used), weight, sum[r]);
      }
    }
    store(totals + key, load_as<Four>(totals + key) + sums(sum[0], sum[1], sum[2], sum[3]));
  }
}

}  // namespace
LATENTOPS_ISA_END

namespace latentops::cpu {

template <>
const HeadSumKernels& compiled<HeadSumKernels, Isa::LATENTOPS_ISA_NAME>() {
  static constexpr HeadSumKernels kKernels = {LATENTOPS_ISA_NAME::add_heads};
  return kKernels;
}

}  // namespace latentops::cpu
