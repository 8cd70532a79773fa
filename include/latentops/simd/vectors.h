// A CPU's fp32 vectors, loaded from and packed into the storage types. Each instruction set's file
// gives fma, the limits, fold, the widening loads, and the narrowing steps.
#pragma once

#include <type_traits>

#include "latentops/simd/memory.h"
#include "latentops/simd/rounding.h"
#include "latentops/simd/target.h"

#if LATENTOPS_VECTOR_BYTES == 64
#include "latentops/simd/avx512.h"
#elif LATENTOPS_VECTOR_BYTES == 32
#include "latentops/simd/avx2.h"
#elif defined(LATENTOPS_ISA_NEON) || defined(LATENTOPS_ISA_NEON_BF16)
#include "latentops/simd/neon.h"
#else
#include "latentops/simd/portable.h"
#endif

LATENTOPS_ISA_BEGIN

LATENTOPS_INLINE Vec load(const float* from) { return load_as<Vec>(from); }

// A vector of stored values, as they are.
template <class T>
LATENTOPS_INLINE Packed load_bits(const T* row, int64_t at, Whole /*end*/) {
  return load_as<Packed>(row + at);
}

template <class T>
LATENTOPS_INLINE Packed load_bits(const T* row, int64_t at, int64_t end) {
  return load_first(row + at, (end - at) * int64_t{sizeof(T)});
}

template <class T>
LATENTOPS_INLINE Vec load(const T* row, int64_t at, Whole /*end*/) {
  return load(row + at);
}

template <class T>
LATENTOPS_INLINE Vec load(const T* row, int64_t at, int64_t end) {
  Packed padded;
  const void* from = first_or_padded(bytes_after(row, at * int64_t{sizeof(T)}),
                                     (end - at) * int64_t{sizeof(T)}, kLanes * sizeof(T), padded);
  return load(static_cast<const T*>(from));
}

template <class T, class End>
LATENTOPS_INLINE Two load_two(const T* row, int64_t at, End end) {
  return {load(row, at, end), load(row, at + kLanes, end)};
}

// Rounds two vectors into one of a 16-bit type.
template <class T>
LATENTOPS_INLINE Packed pack(Two v) {
  return std::is_same_v<T, Fp16> ? to_fp16(v.a, v.b) : to_bf16(v.a, v.b);
}

// Compilers make one instruction of this.
LATENTOPS_INLINE Four square_root(Four v) {
  return Four{__builtin_sqrtf(v[0]), __builtin_sqrtf(v[1]), __builtin_sqrtf(v[2]),
              __builtin_sqrtf(v[3])};
}

// A function is one long chain of dependent steps. The core keeps its units busy only if the steps
// of several vectors take turns in the code. So functions work on this many vectors at once.
inline constexpr int kChains = 4;
inline constexpr int64_t kRealLanes = kChains * kLanes;

LATENTOPS_ISA_END
