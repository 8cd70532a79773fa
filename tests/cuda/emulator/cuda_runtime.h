// Stands in for NVIDIA's header of this name, so that a host compiler builds a .cu file unchanged.
// Types and number formats still come from NVIDIA's own headers.
#pragma once

#include <cuda_runtime_api.h>
#include <vector_functions.h>

#include <map>

#include "grid.h"

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the names are CUDA's.

#define __launch_bounds__(...)
// One copy for each thread would be silently wrong.
#undef __shared__
#define __shared__ static_assert(false, "use shared_memory() from cuda/ptx.h");

namespace emulator {

// Bytes of shared memory: what a kernel gets without asking, and the most on any chip from sm_80
// on.
inline constexpr int kUsualShared = 48 << 10;
inline constexpr int kMostShared = 99 << 10;

template <class Kernel>
int& shared_limit(Kernel* kernel) {
  static thread_local std::map<Kernel*, int> limits;
  return limits.try_emplace(kernel, kUsualShared).first->second;
}

template <class T>
T read_lane(unsigned mask, T value, int source, Site site) {
  if ((mask >> source & 1) == 0) fail("a shuffle reads a lane outside its mask", site);
  return gather(mask, value, site)[source];
}

}  // namespace emulator

inline void __syncthreads(emulator::Site site = emulator::Site::current()) {
  emulator::barrier(site);
}

inline void __syncwarp(unsigned mask = emulator::kAllLanes,
                       emulator::Site site = emulator::Site::current()) {
  emulator::gather(mask, true, site);
}

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = emulator::kLanes,
              emulator::Site site = emulator::Site::current()) {
  return emulator::read_lane(mask, value, (emulator::lane() & -width) | (source & (width - 1)),
                             site);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits, int width = emulator::kLanes,
                  emulator::Site site = emulator::Site::current()) {
  const int own = emulator::lane();
  const bool is_in_later_group = (own ^ bits) > (own | (width - 1));
  return emulator::read_lane(mask, value, is_in_later_group ? own : own ^ bits, site);
}

inline unsigned __ballot_sync(unsigned mask, int vote,
                              emulator::Site site = emulator::Site::current()) {
  unsigned votes = 0;
  for (const unsigned bit : emulator::gather(mask, vote != 0 ? 1U << emulator::lane() : 0U, site))
    votes |= bit;
  return votes;
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute attribute, int value) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaErrorNotSupported;
  if (value < 0 || value > emulator::kMostShared) return cudaErrorInvalidValue;
  emulator::shared_limit(kernel) = value;
  return cudaSuccess;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  return emulator::run_grid(*config, emulator::shared_limit(kernel), [&] { kernel(arguments...); });
}

// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
