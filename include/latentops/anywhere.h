// For code that both the host and a GPU run. There it may call nothing from namespace std.
#pragma once

#include <bit>
#include <cstdint>

#ifdef __CUDACC__
#define LATENTOPS_ANYWHERE __host__ __device__
#else
#define LATENTOPS_ANYWHERE
#endif

namespace latentops {

template <class To, class From>
LATENTOPS_ANYWHERE constexpr To bits_as(const From& value) {
  return __builtin_bit_cast(To, value);
}

LATENTOPS_ANYWHERE inline int log2_of(int64_t power_of_two) {
#ifdef __CUDA_ARCH__
  return __popcll(power_of_two - 1);
#else
  return std::countr_zero(static_cast<uint64_t>(power_of_two));
#endif
}

}  // namespace latentops
