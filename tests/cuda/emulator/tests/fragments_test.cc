// The emulated matrix instructions, against the layouts that CuTe declares for the real ones.
#include <gtest/gtest.h>

#include <bit>
#include <cute/tensor.hpp>
#include <random>
#include <vector>

#include "cuda/ptx.h"
#include "support.h"

namespace {

using namespace latentops::cuda;

// Small whole numbers, so that every sum is exact.
std::vector<float> random_values(int count, unsigned seed) {
  std::mt19937 random(seed);
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(random() % 31) - 15;
  return values;
}

// CuTe maps (lane, value) to an offset in a column-major matrix.
template <class T, class Traits>
__global__ void multiply_as_cute_says(const float* a, const float* b, float* sums) {
  const int lane = static_cast<int>(threadIdx.x);
  const auto pair = [&](const float* matrix, auto layout, int number) {
    const std::array values = {T(matrix[layout(lane, 2 * number)]),
                               T(matrix[layout(lane, 2 * number + 1)])};
    return std::bit_cast<uint32_t>(values);
  };
  const typename Traits::BLayout b_layout;
  const typename Traits::CLayout c_layout;
  Fragments left{};
  float own[4];
  for (int i = 0; i < 4; ++i) {
    left.pair[i] = pair(a, typename Traits::ALayout{}, i);
    own[i] = sums[c_layout(lane, i)];
  }
  multiply_add<T>(own, left, pair(b, b_layout, 0), pair(b, b_layout, 1));
  for (int i = 0; i < 4; ++i) sums[c_layout(lane, i)] = own[i];
}

template <class T, class Instruction>
void check_multiply_add() {
  const auto a = random_values(16 * 16, 1);
  const auto b = random_values(8 * 16, 2);
  auto sums = random_values(16 * 8, 3);
  auto expected = sums;
  for (int at = 0; at < 16 * 8; ++at) {
    for (int k = 0; k < 16; ++k) expected[at] += a[at % 16 + 16 * k] * b[at / 16 + 8 * k];
  }
  const auto kernel = multiply_as_cute_says<T, cute::MMA_Traits<Instruction>>;
  ASSERT_EQ(Launch{}(kernel, a.data(), b.data(), sums.data()), cudaSuccess);
  EXPECT_EQ(sums, expected);
}

TEST(Fragments, MultiplyAddHasCutesLayout) {
  check_multiply_add<__half, cute::SM80_16x8x16_F32F16F16F32_TN>();
  check_multiply_add<__nv_bfloat16, cute::SM80_16x8x16_F32BF16BF16F32_TN>();
}

// CuTe numbers bits. Each value is the number of its first, and the rows lie in reverse order.
template <bool kTransposed, class Traits>
__global__ void load_as_cute_says(int* matches) {
  const int lane = static_cast<int>(threadIdx.x);
  uint16_t* const row = reinterpret_cast<uint16_t*>(shared_memory()) + ptrdiff_t{8} * (31 - lane);
  for (int i = 0; i < 8; ++i) row[i] = typename Traits::SrcLayout{}(lane, 16 * i);
  __syncwarp();
  const auto got = std::bit_cast<std::array<uint16_t, 8>>(load_fragments<kTransposed>(row));
  for (int i = 0; i < 8; ++i) *matches += got[i] == typename Traits::DstLayout{}(lane, 16 * i);
}

TEST(Fragments, LoadsHaveCutesLayout) {
  for (const auto kernel : {load_as_cute_says<false, cute::Copy_Traits<cute::SM75_U32x4_LDSM_N>>,
                            load_as_cute_says<true, cute::Copy_Traits<cute::SM75_U16x8_LDSM_T>>}) {
    int matches = 0;
    ASSERT_EQ(Launch{.shared_bytes = 512}(kernel, &matches), cudaSuccess);
    EXPECT_EQ(matches, 32 * 8);
  }
}

}  // namespace
