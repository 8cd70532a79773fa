// The shared functions, on one value. CUDA's own expf promises only two units in the last place.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <numbers>

#include "core/activation.h"
#include "latentops/anywhere.h"

namespace latentops::cuda {

using Real = float;
#define LATENTOPS_REAL_FUNCTION __device__ inline

__device__ inline float filled(float value) { return value; }
__device__ inline float fma(float a, float b, float c) { return fmaf(a, b, c); }
__device__ inline float at_most(float x, float limit) { return limit < x ? limit : x; }
__device__ inline float at_least(float x, float limit) { return limit > x ? limit : x; }
__device__ inline float magnitude(float x) { return fabsf(x); }
__device__ inline float if_negative(float x, float yes, float no) { return x < 0 ? yes : no; }
__device__ inline float low_bits_as_exponent(float x) {
  return bits_as<float>(bits_as<uint32_t>(x) << 23);
}

#include "core/functions.h"

// All of a warp takes one branch.
__device__ inline float activate(Activation activation, float x) {
  if (activation == Activation::gelu) return activate<Activation::gelu>(x);
  if (activation == Activation::gelu_tanh) return activate<Activation::gelu_tanh>(x);
  return activation == Activation::silu ? activate<Activation::silu>(x) : x;
}

__device__ inline float slope_at(Activation activation, float x) {
  if (activation == Activation::gelu) return slope_of<Activation::gelu>(x);
  if (activation == Activation::gelu_tanh) return slope_of<Activation::gelu_tanh>(x);
  return activation == Activation::silu ? slope_of<Activation::silu>(x) : 1;
}

}  // namespace latentops::cuda
