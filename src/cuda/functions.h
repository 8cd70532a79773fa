// The activations of one value. CUDA's own expf promises only two units in the last place.
#pragma once

#define LATENTOPS_ISA_CUDA
#include "core/functions.h"

namespace latentops::cuda {

// All of a warp takes one branch.
__device__ inline float activate(Activation activation, float x) {
  using one_lane::activate;
  if (activation == Activation::gelu) return activate<Activation::gelu>(x).v[0];
  if (activation == Activation::gelu_tanh) return activate<Activation::gelu_tanh>(x).v[0];
  return activation == Activation::silu ? activate<Activation::silu>(x).v[0] : x;
}

__device__ inline float slope_at(Activation activation, float x) {
  using one_lane::slope_of;
  if (activation == Activation::gelu) return slope_of<Activation::gelu>(x).v[0];
  if (activation == Activation::gelu_tanh) return slope_of<Activation::gelu_tanh>(x).v[0];
  return activation == Activation::silu ? slope_of<Activation::silu>(x).v[0] : 1;
}

}  // namespace latentops::cuda
