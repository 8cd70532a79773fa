#pragma once

#include <cuda_runtime.h>

struct Launch {
  dim3 blocks = 1;
  dim3 threads = 32;
  size_t shared_bytes = 0;
  cudaStream_t stream = nullptr;

  template <class... Parameters, class... Arguments>
  cudaError_t operator()(void (*kernel)(Parameters...), Arguments... arguments) const {
    cudaLaunchConfig_t config{};
    config.gridDim = blocks;
    config.blockDim = threads;
    config.dynamicSmemBytes = shared_bytes;
    config.stream = stream;
    return cudaLaunchKernelEx(&config, kernel, arguments...);
  }
};
