// Accesses that the compiler's vector types cannot spell: partial, streaming and split ones.
#pragma once

#include "latentops/simd/store_mode.h"
#include "latentops/simd/target.h"

#if LATENTOPS_VECTOR_BYTES > 16
#include <immintrin.h>
#endif

LATENTOPS_ISA_BEGIN

// Touch the first `bytes` of a vector and nothing past them. What is not loaded is zero.
#if LATENTOPS_VECTOR_BYTES == 64
LATENTOPS_INLINE __mmask64 first_bytes(int64_t bytes) {
  return bytes < kVectorBytes ? (uint64_t{1} << bytes) - 1 : ~uint64_t{0};
}
LATENTOPS_INLINE Packed load_first(const void* from, int64_t bytes) {
  return _mm512_maskz_loadu_epi8(first_bytes(bytes), from);
}
LATENTOPS_INLINE void store_first(void* to, Packed vector, int64_t bytes) {
  _mm512_mask_storeu_epi8(to, first_bytes(bytes), vector);
}

// Where `wanted` bytes can be read, of which the first `bytes` are those at `from` and the rest are
// zeros. `bytes` may be negative.
LATENTOPS_INLINE const void* first_or_padded(const void* from, int64_t bytes, int64_t /*wanted*/,
                                             Packed& padded) {
  padded = load_first(from, bytes > 0 ? bytes : 0);
  return &padded;
}
#else
LATENTOPS_INLINE Packed load_first(const void* from, int64_t bytes) {
  Packed vector{};
  std::memcpy(&vector, from, bytes);
  return vector;
}
LATENTOPS_INLINE void store_first(void* to, Packed vector, int64_t bytes) {
  if (bytes == kVectorBytes) return store(to, vector);
  const Packed copy = vector;  // Only this one needs a place in memory.
  std::memcpy(to, &copy, bytes);
}

inline constexpr Packed kZeros{};
[[gnu::noinline]] inline const void* pad(const void* from, int64_t bytes, Packed& padded) {
  padded = load_first(from, bytes);
  return &padded;
}
LATENTOPS_INLINE const void* first_or_padded(const void* from, int64_t bytes, int64_t wanted,
                                             Packed& padded) {
  return bytes >= wanted ? from : bytes <= 0 ? &kZeros : pad(from, bytes, padded);
}
#endif

// put() stores a whole vector in the given mode. put_chunks() does too, but where a vector is two
// chunks long, the second goes `chunk_stride` bytes after the first.
#if LATENTOPS_VECTOR_BYTES > 16
inline constexpr bool kCanStream = true;

LATENTOPS_INLINE void fence_streams() { _mm_sfence(); }

template <StoreMode kMode>
LATENTOPS_INLINE void put(std::byte* to, __m256i vector) {
  if constexpr (kMode == StoreMode::cached) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), vector);
  } else if constexpr (kMode == StoreMode::stream) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to), vector);
  } else {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to), _mm256_castsi256_si128(vector));
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + 16), _mm256_extracti128_si256(vector, 1));
  }
}
#else
// Arm cores notice runs of whole-line stores and stream those by themselves.
inline constexpr bool kCanStream = false;

LATENTOPS_INLINE void fence_streams() {}

template <StoreMode kMode>
LATENTOPS_INLINE void put(std::byte* to, Packed vector) {
  store(to, vector);
}
#endif

#if LATENTOPS_VECTOR_BYTES == 64
template <StoreMode kMode>
LATENTOPS_INLINE void put_chunks(std::byte* to, int64_t chunk_stride, Packed vector) {
  put<kMode>(to, _mm512_castsi512_si256(vector));
  put<kMode>(to + chunk_stride, _mm512_extracti64x4_epi64(vector, 1));
}

template <StoreMode kMode>
LATENTOPS_INLINE void put(std::byte* to, Packed vector) {
  if constexpr (kMode == StoreMode::cached) {
    store(to, vector);
  } else if constexpr (kMode == StoreMode::stream) {
    _mm512_stream_si512(reinterpret_cast<__m512i*>(to), vector);
  } else {
    put_chunks<kMode>(to, kChunkBytes, vector);
  }
}
#else
template <StoreMode kMode>
LATENTOPS_INLINE void put_chunks(std::byte* to, int64_t /*chunk_stride*/, Packed vector) {
  put<kMode>(to, vector);
}
#endif

// The address may lie outside the array, which pointer arithmetic would not allow.
template <class T>
LATENTOPS_INLINE const T* bytes_after(const T* from, int64_t bytes) {
  return reinterpret_cast<const T*>(reinterpret_cast<uintptr_t>(from) + bytes);
}

// Keeps a compiler from loading a vector again for each instruction that uses it.
template <class Vector>
LATENTOPS_INLINE Vector in_register(Vector v) {
#if LATENTOPS_VECTOR_BYTES > 16 && !defined(LATENTOPS_EMULATE_AVX512)
  asm("" : "+v"(v));
#endif
  return v;
}

LATENTOPS_ISA_END
