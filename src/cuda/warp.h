// A thread's place, and sums across threads.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace latentops::cuda {

inline constexpr int kLanes = 32;
inline constexpr unsigned kAllLanes = ~0U;

// Blocks and grids have one dimension.
__device__ inline int thread() { return static_cast<int>(threadIdx.x); }
__device__ inline int lane() { return static_cast<int>(threadIdx.x % kLanes); }
__device__ inline int warp() { return static_cast<int>(threadIdx.x / kLanes); }
__device__ inline int64_t thread_of_grid() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

// Over each group of kWidth lanes. All of them get the same bits; CUB would serve only the first.
template <int kWidth = kLanes, class T>
__device__ T sum_of_lanes(T value, unsigned mask = kAllLanes) {
#pragma unroll
  for (int distance = kWidth / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(mask, value, distance);
  return value;
}

template <int kWidth = kLanes, class T>
__device__ T max_of_lanes(T value, unsigned mask = kAllLanes) {
#pragma unroll
  for (int distance = kWidth / 2; distance > 0; distance /= 2)
    value = max(value, __shfl_xor_sync(mask, value, distance));
  return value;
}

// The threads that share a row. With two rows to a warp, each instruction that finds an address or
// turns a short key serves both.
struct HalfWarp {
  static constexpr int kSize = kLanes / 2;

  __device__ static int member() { return thread() % kSize; }
  __device__ static unsigned mask() { return 0xffffU << (thread() & kSize); }

  template <class T>
  __device__ static T sum(T value) {
    return sum_of_lanes<kSize>(value, mask());
  }
  __device__ static uint32_t largest(uint32_t value) { return max_of_lanes<kSize>(value, mask()); }
  __device__ static bool any(bool vote) { return (__ballot_sync(mask(), vote) & mask()) != 0; }
};

// Kahan's, whose error does not grow with the number of terms.
class CarefulSum {
 public:
  __device__ void add(float term) {
    const float corrected = term - excess_;
    const float next = sum_ + corrected;
    excess_ = next - sum_ - corrected;
    sum_ = next;
  }
  __device__ float value() const { return sum_; }

 private:
  float sum_ = 0;
  float excess_ = 0;
};

struct Division {
  int64_t quotient;
  int64_t remainder;
};

// A GPU has no instruction for it, and most divisors here are 1 or larger than the number.
__device__ inline Division divide(int64_t number, int64_t divisor) {
  if (divisor == 1) return {number, 0};
  if (number < divisor) return {0, number};
  const int64_t quotient = number / divisor;
  return {quotient, number - quotient * divisor};
}

}  // namespace latentops::cuda
