// The CPU's source serves CUDA too.
#define LATENTOPS_ISA_CUDA
#include "ops/activation/kernels.simd.cc"  // NOLINT(bugprone-suspicious-include)
