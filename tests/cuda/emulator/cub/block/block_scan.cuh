// Stands in for CUB's header, which is inline PTX. Like CUB's, the storage needs a barrier between
// uses.
#pragma once

#include <cuda_runtime.h>

namespace cub {

enum BlockScanAlgorithm { BLOCK_SCAN_RAKING, BLOCK_SCAN_WARP_SCANS };

template <class T, int kThreads, BlockScanAlgorithm = BLOCK_SCAN_RAKING>
class BlockScan {
 public:
  struct TempStorage {
    T sums[kThreads];
  };

  explicit BlockScan(TempStorage& storage) : sums_(storage.sums) {
    if (blockDim.x != kThreads) emulator::fail("a block of another size than CUB was told");
  }

  void InclusiveSum(T value, T& sum, T& total) {  // NOLINT(readability-identifier-naming)
    sums_[threadIdx.x] = value;
    __syncthreads();
    for (int t = 1; threadIdx.x == 0 && t < kThreads; ++t) sums_[t] += sums_[t - 1];
    __syncthreads();
    sum = sums_[threadIdx.x];
    total = sums_[kThreads - 1];
  }

 private:
  T* sums_;
};

}  // namespace cub
