// Reals for the library's own vector kernels: their functions, loads and stores.
#pragma once

#include <algorithm>

#include "core/functions.h"
#include "cpu/simd/simd.h"
#include "latentops/nonlinearity.h"

LATENTOPS_ISA_BEGIN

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

LATENTOPS_INLINE Real activate(Nonlinearity nonlinearity, Real x) {
  switch (nonlinearity) {
    case Nonlinearity::relu: return at_least(x, 0);
    case Nonlinearity::gelu: return activate<Activation::gelu>(x);
    case Nonlinearity::gelu_tanh: return activate<Activation::gelu_tanh>(x);
    case Nonlinearity::silu: return activate<Activation::silu>(x);
    case Nonlinearity::none: break;
  }
  return x;
}

LATENTOPS_INLINE Vec folded(Real values) {
  static_assert(kChains == 4);
  return (values.v[0] + values.v[1]) + (values.v[2] + values.v[3]);
}

LATENTOPS_ISA_END
