#pragma once

#include <cuda_runtime.h>

// out [rows, 16] = a [rows, depth] * b [depth, 16], where 16 divides depth. It uses every wrapper
// in cuda/ptx.h, and both nvcc and the emulator build it.
template <class T>
cudaError_t tile_product(const T* a, const T* b, float* out, int rows, int depth);
