// One sound kernel, and the same with each planted fault that the emulator is there to catch.
#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <vector>

#include "cuda/ptx.h"
#include "support.h"

namespace {

using namespace latentops::cuda;

constexpr unsigned kAll = ~0U;
constexpr int kThreads = 128;
constexpr int kValues = 4 * kThreads;
constexpr int kWarps = kThreads / 32;
constexpr float kSum = kValues * (kValues + 1) / 2.0F;

enum class Fault {
  none,
  short_shuffle,
  missing_barrier,
  over_read,
  shared_overflow,
  misaligned_load,
  divergent_shuffle,
  narrow_mask,
  skipped_barrier,
};

// Each warp of the block stores the sum of all the values.
__global__ void block_sum(const float* values, float* sums, Fault fault) {
  const int thread = static_cast<int>(threadIdx.x);
  const int shift = fault == Fault::over_read ? 4 : fault == Fault::misaligned_load ? 1 : 0;
  const float4 four = reinterpret_cast<const float4*>(values + shift)[thread];
  float sum = four.x + four.y + four.z + four.w;
  const unsigned mask = fault == Fault::narrow_mask ? 0xffffU << (thread & 16) : kAll;
  for (int distance = fault == Fault::short_shuffle ? 8 : 16; distance > 0; distance /= 2) {
    if (fault != Fault::divergent_shuffle || thread % 32 < 20)
      sum += __shfl_xor_sync(mask, sum, distance);
  }
  auto* const of_warp = reinterpret_cast<float*>(shared_memory());
  if (thread % 32 == 0) of_warp[thread / 32 + (fault == Fault::shared_overflow)] = sum;
  if (fault == Fault::skipped_barrier && thread >= 64) return;
  if (fault != Fault::missing_barrier) __syncthreads();
  if (thread % 32 == 0) sums[thread / 32] = std::accumulate(of_warp, of_warp + kWarps, 0.0F);
}

// The sum of what the warps stored, over their number.
float sum_with(Fault fault) {
  std::vector<float> values(kValues + (fault == Fault::misaligned_load));
  std::iota(values.begin(), values.end(), 1.0F);
  std::vector<float> sums(kWarps);
  const Launch launch{.threads = kThreads, .shared_bytes = kWarps * sizeof(float)};
  EXPECT_EQ(launch(block_sum, values.data(), sums.data(), fault), cudaSuccess);
  return std::accumulate(sums.begin(), sums.end(), 0.0F) / kWarps;
}

TEST(Faults, TheSoundKernelIsRight) { EXPECT_EQ(sum_with(Fault::none), kSum); }

TEST(Faults, AShortShuffleLosesHalfOfEachWarp) {
  EXPECT_LT(sum_with(Fault::short_shuffle), kSum / 2);
}

TEST(Faults, AMissingBarrierReadsPoison) {
  EXPECT_TRUE(std::isnan(sum_with(Fault::missing_barrier)));
}

TEST(FaultsDeathTest, BadAccessesEndTheProcess) {
  EXPECT_DEATH(sum_with(Fault::over_read), "heap-buffer-overflow");
  EXPECT_DEATH(sum_with(Fault::shared_overflow), "heap-buffer-overflow");
  EXPECT_DEATH(sum_with(Fault::misaligned_load), "misaligned address");
}

TEST(FaultsDeathTest, DivergenceEndsTheProcess) {
  EXPECT_DEATH(sum_with(Fault::divergent_shuffle), "faults_test.cc.*has exited or diverged");
  EXPECT_DEATH(sum_with(Fault::narrow_mask), "reads a lane outside its mask");
  EXPECT_DEATH(sum_with(Fault::skipped_barrier),
               "thread \\(64, 0, 0\\).*never reaches the barrier");
}

__global__ void copy_and_read(const float* from, float* seen) {
  auto* const staged = reinterpret_cast<float*>(shared_memory());
  *staged = 1;
  copy_async(staged, from);
  wait_for_copies<0>();  // It has not been committed.
  seen[0] = *staged;
  commit_copies();
  wait_for_copies<1>();
  seen[1] = *staged;
  wait_for_copies<0>();
  seen[2] = *staged;
}

TEST(Faults, ACopyIsPoisonUntilItIsWaitedFor) {
  const std::vector<float> from(4, 7);
  std::vector<float> seen(3);
  const Launch launch{.threads = 1, .shared_bytes = 16};
  ASSERT_EQ(launch(copy_and_read, from.data(), seen.data()), cudaSuccess);
  EXPECT_TRUE(std::isnan(seen[0]) && std::isnan(seen[1]));
  EXPECT_EQ(seen[2], 7);
}

TEST(FaultsDeathTest, ACopyFromPastTheEndEndsTheProcess) {
  const std::vector<float> from(3);
  std::vector<float> seen(3);
  EXPECT_DEATH((Launch{.threads = 1, .shared_bytes = 16}(copy_and_read, from.data(), seen.data())),
               "out of bounds");
}

TEST(FaultsDeathTest, TheHostCannotReadDeviceMemory) {
  void* memory = nullptr;
  ASSERT_EQ(cudaMalloc(&memory, 8), cudaSuccess);
  EXPECT_DEATH(std::exit(*static_cast<volatile int*>(memory)), "use-after-poison");
  EXPECT_EQ(cudaFree(memory), cudaSuccess);
}

__global__ void overrun_a_local_array(int index) {
  volatile int values[4] = {};
  volatile int* const first = values;
  __syncthreads();
  first[index] = 1;
}

TEST(FaultsDeathTest, AStacksRedZonesOutliveABarrier) {
  EXPECT_EQ(Launch{}(overrun_a_local_array, 3), cudaSuccess);
  EXPECT_DEATH(Launch{}(overrun_a_local_array, 4), "stack-buffer-overflow|insufficient space");
}

__global__ void load_rows(size_t pitch) {
  load_fragments<false>(shared_memory() + threadIdx.x * pitch);
}

TEST(FaultsDeathTest, BadFragmentsEndTheProcess) {
  const Launch launch{.shared_bytes = size_t{32} * 144};
  EXPECT_EQ(launch(load_rows, 144), cudaSuccess);
  EXPECT_DEATH(launch(load_rows, 128), "bank conflict");
  EXPECT_DEATH(launch(load_rows, 136), "misaligned");
  EXPECT_DEATH(launch(load_rows, 176), "outside shared memory");
}

}  // namespace
