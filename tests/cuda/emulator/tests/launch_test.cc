// Launches and warp calls, against the CUDA programming guide's rules.
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "support.h"

namespace {

__global__ void record_turn(std::vector<unsigned>* turns) {
  const unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  const unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  turns->push_back(block * blockDim.x * blockDim.y * blockDim.z + thread);
}

TEST(Launch, EveryThreadRunsOnceInAShuffledOrderThatRepeats) {
  const Launch launch{.blocks = {2, 3, 2}, .threads = {5, 7, 3}};
  std::vector<unsigned> turns;
  std::vector<unsigned> again;
  ASSERT_EQ(launch(record_turn, &turns), cudaSuccess);
  ASSERT_EQ(launch(record_turn, &again), cudaSuccess);
  EXPECT_EQ(turns, again);
  std::vector<unsigned> in_order(size_t{12} * 105);
  std::iota(in_order.begin(), in_order.end(), 0);
  EXPECT_NE(turns, in_order);
  std::ranges::sort(turns);
  EXPECT_EQ(turns, in_order);
}

__global__ void do_nothing() {}

TEST(Launch, SizesThatAGpuRefusesAreRefused) {
  EXPECT_EQ(Launch{.blocks = 0}(do_nothing), cudaErrorInvalidConfiguration);
  EXPECT_EQ(Launch{.blocks = dim3(1, 65536)}(do_nothing), cudaErrorInvalidConfiguration);
  EXPECT_EQ(Launch{.threads = 1025}(do_nothing), cudaErrorInvalidConfiguration);
  const Launch large{.threads = 1024, .shared_bytes = 64 << 10};
  const auto allow = [](int bytes) {
    return cudaFuncSetAttribute(do_nothing, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
  };
  EXPECT_EQ(allow(48 << 10), cudaSuccess);
  EXPECT_EQ(large(do_nothing), cudaErrorInvalidValue);
  EXPECT_EQ(allow(100 << 10), cudaErrorInvalidValue);
  EXPECT_EQ(allow(64 << 10), cudaSuccess);
  EXPECT_EQ(large(do_nothing), cudaSuccess);
}

__global__ void append(std::vector<int>* order, int number) { order->push_back(number); }

TEST(Launch, AStreamRunsAsLateAsItsWaitsAllow) {
  cudaStream_t first = nullptr;
  cudaStream_t second = nullptr;
  cudaEvent_t event = nullptr;
  cudaStreamCreateWithFlags(&first, cudaStreamNonBlocking);
  cudaStreamCreateWithFlags(&second, cudaStreamNonBlocking);
  cudaEventCreateWithFlags(&event, 0);
  std::vector<int> order;
  Launch{.threads = 1, .stream = first}(append, &order, 1);
  cudaEventRecord(event, first);
  Launch{.threads = 1, .stream = first}(append, &order, 2);
  Launch{.threads = 1, .stream = second}(append, &order, 3);
  cudaStreamWaitEvent(second, event);
  Launch{.threads = 1, .stream = second}(append, &order, 4);
  cudaStreamSynchronize(second);
  EXPECT_EQ(order, (std::vector{3, 1, 4}));
  cudaDeviceSynchronize();
  EXPECT_EQ(order.back(), 2);
  cudaEventDestroy(event);
}

TEST(Launch, ACaptureRefusesWaitsAndTheDefaultStream) {
  cudaStream_t stream = nullptr;
  cudaGraph_t graph = nullptr;
  cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
  EXPECT_EQ(cudaDeviceSynchronize(), cudaErrorStreamCaptureUnsupported);
  EXPECT_EQ(Launch{}(do_nothing), cudaErrorStreamCaptureImplicit);
  cudaStreamEndCapture(stream, &graph);
  cudaGraphDestroy(graph);
  EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess);
}

struct Seen {
  unsigned broadcast, swapped, votes;
};

// The two halves of a warp go separate ways for the vote, which their masks allow.
__global__ void talk(Seen* seen) {
  const unsigned lane = threadIdx.x;
  seen[lane].broadcast = __shfl_sync(~0U, lane, 11, 8);
  seen[lane].swapped = __shfl_xor_sync(~0U, lane, 16, 16);
  if (lane < 16) {
    seen[lane].votes = __ballot_sync(0x0000ffff, lane % 4 == 0);
  } else {
    seen[lane].votes = __ballot_sync(0xffff0000, lane % 4 == 1);
  }
}

TEST(Launch, WarpCallsFollowTheirWidthsAndMasks) {
  std::vector<Seen> seen(32);
  ASSERT_EQ(Launch{}(talk, seen.data()), cudaSuccess);
  for (unsigned lane = 0; lane < 32; ++lane) {
    EXPECT_EQ(seen[lane].broadcast, lane / 8 * 8 + 3);
    EXPECT_EQ(seen[lane].swapped, lane % 16);  // A group may read an earlier one, but no later one.
    EXPECT_EQ(seen[lane].votes, lane < 16 ? 0x00001111U : 0x22220000U);
  }
}

}  // namespace
