// Vector sources are compiled once for each instruction set, with LATENTOPS_ISA_<NAME> defined and
// no -m flags. Only the code between LATENTOPS_ISA_BEGIN and LATENTOPS_ISA_END may use the set's
// instructions, and it lies in the set's own namespace. So an inline function that the builds
// share, such as std::min, is the same plain code whichever copy the linker keeps.
//
// Put every #include above LATENTOPS_ISA_BEGIN.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "latentops/isa.h"
#include "latentops/numbers.h"

#if defined(LATENTOPS_ISA_AVX512_BF16)
#define LATENTOPS_ISA_NAME avx512_bf16
#define LATENTOPS_ISA_FEATURES "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16"
#define LATENTOPS_BF16_PRODUCTS
#define LATENTOPS_VECTOR_BYTES 64
#elif defined(LATENTOPS_ISA_AVX512)
#define LATENTOPS_ISA_NAME avx512
#define LATENTOPS_ISA_FEATURES "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl"
#define LATENTOPS_VECTOR_BYTES 64
#elif defined(LATENTOPS_ISA_AVX2)
#define LATENTOPS_ISA_NAME avx2
#define LATENTOPS_ISA_FEATURES "avx2,fma,f16c"
#define LATENTOPS_VECTOR_BYTES 32
#elif defined(LATENTOPS_ISA_NEON_BF16)
#define LATENTOPS_ISA_NAME neon_bf16
#if defined(__clang__)
#define LATENTOPS_ISA_FEATURES "bf16"
#endif
#define LATENTOPS_BF16_PRODUCTS
#define LATENTOPS_VECTOR_BYTES 16
#elif defined(LATENTOPS_ISA_NEON)
#define LATENTOPS_ISA_NAME neon
#define LATENTOPS_VECTOR_BYTES 16
#else
#define LATENTOPS_ISA_NAME portable
#define LATENTOPS_VECTOR_BYTES 16
#endif

#define LATENTOPS_PRAGMA(words) _Pragma(#words)
#if !defined(LATENTOPS_ISA_FEATURES) || \
    (defined(LATENTOPS_EMULATE_AVX512) && LATENTOPS_VECTOR_BYTES == 64)
#define LATENTOPS_PUSH_TARGET(features)
#define LATENTOPS_POP_TARGET
#elif defined(__clang__)
#define LATENTOPS_PUSH_TARGET(features) \
  LATENTOPS_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define LATENTOPS_POP_TARGET LATENTOPS_PRAGMA(clang attribute pop)
#else
#define LATENTOPS_PUSH_TARGET(features) \
  LATENTOPS_PRAGMA(GCC push_options) LATENTOPS_PRAGMA(GCC target(features))
#define LATENTOPS_POP_TARGET LATENTOPS_PRAGMA(GCC pop_options)
#endif

// GCC 14 and later drop the tokens that follow these pragmas in a macro, so each comes last.
// clang-format off
#define LATENTOPS_ISA_NAMESPACE latentops::cpu::LATENTOPS_ISA_NAME
#define LATENTOPS_ISA_BEGIN \
  namespace LATENTOPS_ISA_NAMESPACE { LATENTOPS_PUSH_TARGET(LATENTOPS_ISA_FEATURES)
#define LATENTOPS_ISA_END } LATENTOPS_POP_TARGET
// clang-format on

#define LATENTOPS_INLINE [[gnu::always_inline]] inline

#if defined(NDEBUG)
#define LATENTOPS_UNROLLED _Pragma("GCC unroll 16")
#else
#define LATENTOPS_UNROLLED  // With sanitizers it would take minutes to compile.
#endif

LATENTOPS_ISA_BEGIN

inline constexpr Isa kThisIsa = Isa::LATENTOPS_ISA_NAME;
inline constexpr Isa kBaseIsa = base_of(kThisIsa);

// Whether the base set's kernel serves, for one that rounds to these types or squares them. Of the
// extensions, only x86's has instructions for that.
template <class... T>
inline constexpr bool kIsInherited =
    kThisIsa != kBaseIsa && !(kThisIsa == Isa::avx512_bf16 && (std::is_same_v<T, Bf16> || ...));

inline constexpr int64_t kVectorBytes = LATENTOPS_VECTOR_BYTES;
inline constexpr int64_t kLanes = kVectorBytes / sizeof(float);

// Casts between these keep the bits.
using Vec = float __attribute__((vector_size(kVectorBytes)));
using Ints = int32_t __attribute__((vector_size(kVectorBytes)));
using Words = uint32_t __attribute__((vector_size(kVectorBytes)));
using Shorts = uint16_t __attribute__((vector_size(kVectorBytes)));
// A full vector of stored values, whatever their type.
using Packed = long long __attribute__((vector_size(kVectorBytes)));

using Four = float __attribute__((vector_size(16)));
using FourInts = int32_t __attribute__((vector_size(16)));

struct Two {
  Vec a;
  Vec b;
};

// A loop's body takes the row's end as a template parameter: Whole in the main loop, and a number
// in the tail. Lanes past that end are loaded as zeros and never stored.
struct Whole {};

template <class Vector>
LATENTOPS_INLINE Vector load_as(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
LATENTOPS_INLINE void store(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

// Subtracting zero changes nothing, not even the sign of a zero.
LATENTOPS_INLINE Vec splat(float value) { return value - Vec{}; }

// Picks lanes by number from a followed by b.
template <int... kPicks, class Vector>
LATENTOPS_INLINE Vector shuffle(Vector a, Vector b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, kPicks...);
#else
  return __builtin_shuffle(a, b, decltype(a == b){kPicks...});
#endif
}

LATENTOPS_ISA_END
