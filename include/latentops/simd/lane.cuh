// A GPU's stand-in for target.h and vectors.h. Its lanes are threads, so a "vector" is one value.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#define LATENTOPS_ISA_NAMESPACE latentops::cuda::one_lane
#define LATENTOPS_ISA_BEGIN namespace LATENTOPS_ISA_NAMESPACE {
#define LATENTOPS_ISA_END }
#define LATENTOPS_INLINE __device__ inline

LATENTOPS_ISA_BEGIN

using Vec = float;
using Words = uint32_t;

inline constexpr int kChains = 1;

LATENTOPS_INLINE Vec splat(float value) { return value; }
LATENTOPS_INLINE Vec fma(Vec a, Vec b, Vec c) { return fmaf(a, b, c); }
LATENTOPS_INLINE Vec at_most(Vec value, Vec limit) { return limit < value ? limit : value; }
LATENTOPS_INLINE Vec at_least(Vec value, Vec limit) { return limit > value ? limit : value; }
LATENTOPS_INLINE Vec square_root(Vec v) { return sqrtf(v); }

LATENTOPS_ISA_END
