// How a declaration reaches the kernels that were written with latentops/simd.h.
#pragma once

#include "latentops/isa.h"
#include "latentops/schema.h"

// The build lists the instruction sets for which it has compiled them, `portable` first.
#ifndef LATENTOPS_BUILT_ISAS
#define LATENTOPS_BUILT_ISAS latentops::Isa::portable
#endif

namespace latentops {
namespace detail {

template <class Args>
struct SimdKernels {
  void (*forward)(const Args& args, const Context& context) = nullptr;
  void (*backward)(const Args& args, const Args& grad, const Context& context) = nullptr;
};

template <Isa kIsa>
struct OnCpu {};
struct OnCuda {};

// LATENTOPS_SIMD_KERNELS defines it. If the linker misses it, that macro is missing.
template <class Args, class Target>
SimdKernels<Args> compiled_kernels();

template <class Args, Isa kFirst, Isa... kRest>
SimdKernels<Args> kernels_among(Isa isa) {
  auto* found = compiled_kernels<Args, OnCpu<kFirst>>;
  for (const Isa wanted : {base_of(isa), isa})
    ((found = kRest == wanted ? compiled_kernels<Args, OnCpu<kRest>> : found), ...);
  return found();
}

// An instruction set that was not built gives way to the one that it extends, or to `portable`.
template <class Args>
SimdKernels<Args> cpu_kernels(Isa isa) {
  return kernels_among<Args, LATENTOPS_BUILT_ISAS>(isa);
}

}  // namespace detail

// The usual tile of such an operator: the fewest values that a thread takes.
inline Tile grain_tile() { return {"grain", 1 << 14, {1 << 12, 1 << 14, 1 << 16, 1 << 18}}; }

// Gives an operator the kernels that LATENTOPS_SIMD_KERNELS names for its arguments: for the CPU,
// where each call takes the instruction set in use, and for CUDA if that was built.
template <class Args>
void add_simd_kernels(Schema<Args>& schema) {
  const bool has_backward = detail::cpu_kernels<Args>(Isa::portable).backward != nullptr;
  schema.kernel(DeviceType::cpu, [](const Args& args, const Context& context) {
    detail::cpu_kernels<Args>(context.isa).forward(args, context);
  });
  if (has_backward) {
    schema.backward_kernel(DeviceType::cpu,
                           [](const Args& args, const Args& grad, const Context& context) {
                             detail::cpu_kernels<Args>(context.isa).backward(args, grad, context);
                           });
  }
#ifdef LATENTOPS_HAS_CUDA
  const auto on_cuda = detail::compiled_kernels<Args, detail::OnCuda>();
  schema.kernel(DeviceType::cuda, on_cuda.forward);
  if (has_backward) schema.backward_kernel(DeviceType::cuda, on_cuda.backward);
#endif
}

}  // namespace latentops
