// One loop for every formula and type.
#pragma once

#include <algorithm>

#include "cpu/elementwise.h"
#include "cpu/simd/functions.h"

LATENTOPS_ISA_BEGIN

struct Sigmoid {
  LATENTOPS_INLINE static Real of(Real x) { return sigmoid(x); }
};

struct SigmoidGradient {
  LATENTOPS_INLINE static Real of(Real y, Real grad) { return grad * (y * (filled(1) - y)); }
};

template <Activation kActivation>
struct Activate {
  LATENTOPS_INLINE static Real of(Real x) { return activate<kActivation>(x); }
};

template <Activation kActivation>
struct ActivationGradient {
  LATENTOPS_INLINE static Real of(Real x, Real grad) { return grad * slope_of<kActivation>(x); }
};

template <class Function, class T>
struct Map {
  static constexpr int64_t kStep = kRealLanes;

  template <class End>
  LATENTOPS_INLINE static Real values(const T* first, const T* second, int64_t at, End end) {
    if constexpr (requires(Real x) { Function::of(x); }) {
      return Function::of(load_real(first, at, end));
    } else {
      return Function::of(load_real(first, at, end), load_real(second, at, end));
    }
  }

  [[gnu::noinline]] static void part(const T* first, const T* second, T* to, int64_t at,
                                     int64_t end) {
    if (at < end) store_real(to, at, end, values(first, second, at, end));
  }

  static void run(const MapJob& job) {
    const auto* const first = reinterpret_cast<const T*>(job.from[0]);
    const auto* const second = reinterpret_cast<const T*>(job.from[1]);
    auto* const to = reinterpret_cast<T*>(job.to);
    const int64_t count = job.count;
    // In a long run the stores are aligned, so that none is split between cache lines.
    const auto unaligned =
        static_cast<int64_t>(-reinterpret_cast<uintptr_t>(to) % kVectorBytes / sizeof(T));
    const bool is_long = count >= 8 * kStep;
    int64_t at = is_long ? unaligned : 0;
    part(first, second, to, 0, at);
    if (kCanStream && job.streams && is_long) {
      for (; at + kStep <= count; at += kStep) {
        prefetch<kStep>(first + at, 4096);
        store_or_stream(to, at, Whole{}, values(first, second, at, Whole{}), true);
      }
      fence_streams();
    }
    for (; at + kStep <= count; at += kStep)
      store_real(to, at, Whole{}, values(first, second, at, Whole{}));
    part(first, second, to, at, count);
  }
};

inline MapValues pick_map(Formula formula, DType type) {
  return visit_float(type, [&]<class T>(T) -> MapValues {
    if constexpr (kIsInherited<T>) {
      return compiled<ElementwiseKernels, kBaseIsa>().map(formula, type);
    } else {
      return visit_activation(formula.activation, [&]<Activation kActivation>() -> MapValues {
        if constexpr (kActivation == Activation::none) {
          return formula.is_gradient ? Map<SigmoidGradient, T>::run : Map<Sigmoid, T>::run;
        } else {
          return formula.is_gradient ? Map<ActivationGradient<kActivation>, T>::run
                                     : Map<Activate<kActivation>, T>::run;
        }
      });
    }
  });
}

LATENTOPS_ISA_END
