// The shared functions, on a few vectors at once.
#pragma once

#include <algorithm>
#include <numbers>

#include "core/activation.h"
#include "cpu/simd/simd.h"

LATENTOPS_ISA_BEGIN

// A function is one long chain of dependent steps. The core keeps its units busy only if the steps
// of several vectors take turns in the code.
inline constexpr int kChains = 4;
inline constexpr int64_t kRealLanes = kChains * kLanes;

struct Real {
  Vec v[kChains];
};

#define LATENTOPS_EACH_CHAIN(expression)                                                \
  Real result;                                                                          \
  _Pragma("GCC unroll 8") for (int i = 0; i < kChains; ++i) result.v[i] = (expression); \
  return result

LATENTOPS_INLINE Real filled(Vec value) { LATENTOPS_EACH_CHAIN(value); }
LATENTOPS_INLINE Real filled(float value) { return filled(splat(value)); }
LATENTOPS_INLINE Real operator+(Real a, Real b) { LATENTOPS_EACH_CHAIN(a.v[i] + b.v[i]); }
LATENTOPS_INLINE Real operator-(Real a, Real b) { LATENTOPS_EACH_CHAIN(a.v[i] - b.v[i]); }
LATENTOPS_INLINE Real operator*(Real a, Real b) { LATENTOPS_EACH_CHAIN(a.v[i] * b.v[i]); }
LATENTOPS_INLINE Real operator/(Real a, Real b) { LATENTOPS_EACH_CHAIN(a.v[i] / b.v[i]); }
LATENTOPS_INLINE Real fma(Real a, Real b, Real c) {
  LATENTOPS_EACH_CHAIN(fma(a.v[i], b.v[i], c.v[i]));
}
LATENTOPS_INLINE Real at_most(Real x, Real limit) {
  LATENTOPS_EACH_CHAIN(at_most(x.v[i], limit.v[i]));
}
LATENTOPS_INLINE Real at_least(Real x, Real limit) {
  LATENTOPS_EACH_CHAIN(at_least(x.v[i], limit.v[i]));
}
LATENTOPS_INLINE Real magnitude(Real x) { LATENTOPS_EACH_CHAIN(Vec(Words(x.v[i]) & 0x7fffffff)); }
LATENTOPS_INLINE Real if_negative(Real x, Real yes, Real no) {
  LATENTOPS_EACH_CHAIN(x.v[i] < 0 ? yes.v[i] : no.v[i]);
}
LATENTOPS_INLINE Real low_bits_as_exponent(Real x) {
  LATENTOPS_EACH_CHAIN(Vec(Words(x.v[i]) << 23));
}

#define LATENTOPS_REAL_FUNCTION LATENTOPS_INLINE
#include "core/functions.h"

template <class T, class End>
LATENTOPS_INLINE Real load_real(const T* row, int64_t at, End end) {
  Real values;
#pragma GCC unroll 4
  for (int i = 0; i < kChains; i += 2) {
    const Two two = load_two(row, at + i * kLanes, end);
    values.v[i] = two.a;
    values.v[i + 1] = two.b;
  }
  return values;
}

// Rounded to T. Only whole vectors can stream.
template <class T, class End>
LATENTOPS_INLINE void store_or_stream(T* row, int64_t at, End end, Real values, bool streams) {
  constexpr int kVectors = sizeof(T) == 2 ? 2 : 1;  // in one store
  constexpr int kStores = kChains / kVectors;
  Packed packed[kStores];
#pragma GCC unroll 8
  for (int64_t i = 0; i < kStores; ++i) {
    const Vec* const v = &values.v[i * kVectors];
    packed[i] = kVectors == 1 ? Packed(v[0]) : pack<T>({v[0], v[kVectors - 1]});
  }
  auto* const to = reinterpret_cast<std::byte*>(row + at);
  if constexpr (!std::is_same_v<End, Whole>) {
    const int64_t bytes = (end - at) * int64_t{sizeof(T)};
#pragma GCC unroll 8
    for (int64_t i = 0; i < kStores; ++i) {
      if (i * kVectorBytes < bytes)
        store_first(to + i * kVectorBytes, packed[i],
                    std::min(bytes - i * kVectorBytes, kVectorBytes));
    }
  } else if (kCanStream && streams) {
#pragma GCC unroll 8
    for (int64_t i = 0; i < kStores; ++i) put<StoreMode::stream>(to + i * kVectorBytes, packed[i]);
  } else {
#pragma GCC unroll 8
    for (int64_t i = 0; i < kStores; ++i) store(to + i * kVectorBytes, packed[i]);
  }
}

template <class T, class End>
LATENTOPS_INLINE void store_real(T* row, int64_t at, End end, Real values) {
  store_or_stream(row, at, end, values, false);
}

LATENTOPS_INLINE Vec folded(Real values) {
  static_assert(kChains == 4);
  return (values.v[0] + values.v[1]) + (values.v[2] + values.v[3]);
}

LATENTOPS_ISA_END
