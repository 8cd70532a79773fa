#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

#include "cuda/queue.h"
#include "latentops/loops.cuh"

namespace latentops::cuda {

struct Grid {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
};

cudaLaunchConfig_t configuration(const Queue& queue, const Grid& grid);

// A kernel takes one struct, as `const __grid_constant__`, so that no thread makes a copy of it.
// Its launch bounds name a number of blocks too, or ptxas may spill registers to fit one more.
template <class Job>
void launch(const Queue& queue, void (*kernel)(Job), const Grid& grid, const Job& job) {
  constexpr size_t kUsualShared = 48 << 10;
  constexpr int kMostShared = 99 << 10;  // on sm_86 and sm_89; the same for all threads' launches
  static_assert(sizeof(Job) <= 4096);
  if (grid.blocks == 0) return;
  if (grid.shared_bytes > kUsualShared) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kMostShared),
          "asking for shared memory");
  }
  const cudaLaunchConfig_t config = configuration(queue, grid);
  check(cudaLaunchKernelEx(&config, kernel, job), "a launch");
}

}  // namespace latentops::cuda
