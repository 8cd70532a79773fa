// Vector kernels from one source, for each of a CPU's instruction sets and for CUDA. The build
// compiles such a source once for each; docs/vector-kernels.md is the manual.
//
//   LATENTOPS_SIMD_BEGIN
//   void forward(const Args& args, const Context& context) {
//     map_values(context, 16384, {args.y}, {args.x}, LATENTOPS_LAMBDA(Real x) { return exp(x); });
//   }
//   LATENTOPS_SIMD_END
//   LATENTOPS_SIMD_KERNELS(Args, forward)
//
// map_values(context, grain, {outputs...}, {inputs...}, function) stores function(inputs...).
// map_rows has the same arguments, and calls function(row) for each row along the last axis. That
// has sum, max and store, each of which takes a function of the inputs, and width.
//
// Only the names in that manual are public. All else here and in latentops/simd/ may change.
#pragma once

#if !defined(LATENTOPS_ISA_PORTABLE) && !defined(LATENTOPS_ISA_AVX2) &&      \
    !defined(LATENTOPS_ISA_AVX512) && !defined(LATENTOPS_ISA_AVX512_BF16) && \
    !defined(LATENTOPS_ISA_NEON) && !defined(LATENTOPS_ISA_NEON_BF16) &&     \
    !defined(LATENTOPS_ISA_CUDA)
#error "list this source after SIMD in latentops_add_plugin, which compiles it for each target"
#endif

#include "latentops/simd/maths.h"
#include "latentops/simd_kernels.h"

// LATENTOPS_SIMD_BEGIN and LATENTOPS_SIMD_END enclose all code that uses a Real, outside any
// namespace and below every #include. Their namespace is anonymous, so the linker can never take
// one instruction set's copy of a function for another's.
//
// LATENTOPS_LAMBDA starts the function of a loop, and LATENTOPS_FUNCTION one that it calls.
// clang-format off
#if defined(LATENTOPS_ISA_CUDA)
#include "latentops/simd/cuda_loops.cuh"

#define LATENTOPS_SIMD_TARGET latentops::detail::OnCuda
#define LATENTOPS_SIMD_BEGIN \
  namespace { using namespace latentops; using namespace LATENTOPS_ISA_NAMESPACE::kit;
#define LATENTOPS_SIMD_END }
#define LATENTOPS_LAMBDA [=] __device__
#else
#include "latentops/simd/cpu_loops.h"

#define LATENTOPS_SIMD_TARGET latentops::detail::OnCpu<latentops::Isa::LATENTOPS_ISA_NAME>
#define LATENTOPS_SIMD_BEGIN \
  namespace { using namespace latentops; using namespace LATENTOPS_ISA_NAMESPACE::kit; \
  LATENTOPS_PUSH_TARGET(LATENTOPS_ISA_FEATURES)
#define LATENTOPS_SIMD_END } LATENTOPS_POP_TARGET
#define LATENTOPS_LAMBDA [=]
#endif
// clang-format on
#define LATENTOPS_FUNCTION LATENTOPS_INLINE

// Below LATENTOPS_SIMD_END, for each operator: its argument struct, its forward kernel, and any
// backward one. add_simd_kernels() finds them.
#define LATENTOPS_SIMD_KERNELS(Args, ...)                              \
  template <>                                                          \
  latentops::detail::SimdKernels<Args>                                 \
  latentops::detail::compiled_kernels<Args, LATENTOPS_SIMD_TARGET>() { \
    return {__VA_ARGS__};                                              \
  }
