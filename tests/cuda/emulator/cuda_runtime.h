// Stands in for NVIDIA's header of this name, so that a host compiler builds a .cu file unchanged.
// Types and number formats still come from NVIDIA's own headers.
#pragma once

#include <cuda_runtime_api.h>
#include <vector_functions.h>

#include <cmath>
#include <cstdint>
#include <utility>

#include "grid.h"
#include "runtime.h"

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the names are CUDA's.

#define __launch_bounds__(...)
// One copy for each thread would be silently wrong.
#undef __shared__
#define __shared__ static_assert(false, "use shared_memory() from cuda/ptx.h");

namespace emulator {

template <class T>
T read_lane(unsigned mask, T value, int source, Site site) {
  static_assert(sizeof(T) <= sizeof(uint64_t));
  uint64_t bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = shuffle(mask, bits, source, site);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

}  // namespace emulator

inline void __syncthreads(emulator::Site site = emulator::Site::current()) {
  emulator::barrier(site);
}

inline void __syncwarp(unsigned mask = emulator::kAllLanes,
                       emulator::Site site = emulator::Site::current()) {
  emulator::ballot(mask, false, site);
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
  return emulator::ballot(mask, vote != 0, site);
}

// Threads take turns, so these need no lock.
inline int atomicAdd(int* address, int value) { return std::exchange(*address, *address + value); }
inline int atomicCAS(int* address, int expected, int value) {
  return std::exchange(*address, *address == expected ? value : *address);
}

template <std::integral T>
T min(T a, T b) {
  return a < b ? a : b;
}
template <std::integral T>
T max(T a, T b) {
  return a < b ? b : a;
}
inline float max(float a, float b) { return std::fmax(a, b); }
inline float __fdividef(float a, float b) { return a * (1 / b); }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

template <class T>
cudaError_t cudaGetSymbolAddress(void** address, const T& symbol) {
  return emulator::find_symbol(address, &symbol, sizeof symbol);
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute attribute, int value) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaErrorNotSupported;
  return emulator::allow_shared(reinterpret_cast<const void*>(kernel), value);
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  return emulator::launch(*config, reinterpret_cast<const void*>(kernel),
                          [=] { kernel(arguments...); });
}

// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
