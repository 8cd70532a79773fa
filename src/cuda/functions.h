// The shared functions, on one value. CUDA's own expf promises only two units in the last place.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <numbers>

#include "latentops/anywhere.h"

namespace latentops::cuda {

using Real = float;
#define LATENTOPS_REAL_FUNCTION __device__ inline

__device__ inline float filled(float value) { return value; }
__device__ inline float fma(float a, float b, float c) { return fmaf(a, b, c); }
__device__ inline float at_most(float x, float limit) { return limit < x ? limit : x; }
__device__ inline float at_least(float x, float limit) { return limit > x ? limit : x; }
__device__ inline float low_bits_as_exponent(float x) {
  return bits_as<float>(bits_as<uint32_t>(x) << 23);
}

#include "core/functions.h"

}  // namespace latentops::cuda
