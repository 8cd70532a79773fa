// The library's activations and their slopes, as functions of Reals on any target.
#pragma once

#include "core/activation.h"
#include "latentops/simd/maths.h"

LATENTOPS_ISA_BEGIN

// 2^f * scale for |f| <= 1/2, within 2e-7. It is exactly `scale` at 0. That is a constant power of
// two, which the compiler folds into the coefficients.
LATENTOPS_INLINE Real two_to_the_fraction(Real f, float scale = 1) {
  constexpr float kLinear = 6.9314698e-1F;  // NOLINT(modernize-use-std-numbers): fitted, not ln 2
  return polynomial(f, 1.3264727e-3F * scale, 9.6715130e-3F * scale, 5.5507337e-2F * scale,
                    2.4022242e-1F * scale, kLinear * scale, scale);
}

// sigmoid(x) with a relative error of 2e-6, in fewer steps. silu and GELU's tanh form use it, since
// their gate multiplies a value that has errors of its own.
LATENTOPS_INLINE Real gate_of(Real x) {
  x = within(x, -104, 20);
  const Real rounder = kRounder + 127 - 64;
  const Real shifted = fma(x, -kLog2E, rounder);
  const Real f = fma(x, -kLog2E, rounder - shifted);
  return 0x1p-64F / fma(two_to_the_fraction(f), low_bits_as_exponent(shifted), 0x1p-64F);
}

// 1 / P(N < -a) for a normal N and a >= 0, as the 16th power of a polynomial, which is cheaper than
// an exponential. It is within 3e-6 up to a = 4. Beyond 4.7, where it is not within 1e-5, a / it is
// within 1e-10.
LATENTOPS_INLINE Real inverse_of_tail(Real a) {
  Real root =
      polynomial(a, 1.68028635e-7F, -1.28174156e-6F, 8.82115091e-6F, 4.85451383e-5F, 3.91843714e-5F,
                 3.42274946e-3F, 2.20786091e-2F, 5.20744361e-2F, 1.04427385F);
  root = root * root;
  root = root * root;
  root = root * root;
  return root * root;
}

// In GELU's tanh form the gate is sigmoid(x * (kGeluLinear + kGeluCubic * x^2)).
inline constexpr float kGeluLinear = 1.59576912F;
inline constexpr float kGeluCubic = 0.044715F * kGeluLinear;

template <Activation kActivation>
LATENTOPS_INLINE Real activate(Real x) {
  if constexpr (kActivation == Activation::gelu) {
    const Real a = at_most(abs(x), 20);
    return at_least(x, 0) - a / inverse_of_tail(a);
  } else if constexpr (kActivation == Activation::gelu_tanh) {
    x = at_least(x, -20);
    return x * gate_of(x * fma(x * x, kGeluCubic, kGeluLinear));
  } else if constexpr (kActivation == Activation::silu) {
    return at_least(x, -104) * gate_of(x);
  } else {
    return x;
  }
}

template <Activation kActivation>
LATENTOPS_INLINE Real slope_of(Real x) {
  if constexpr (kActivation == Activation::gelu) {
    // The slopes at x and -x add up to 1.
    const Real a = at_most(abs(x), 8.9F);
    const Real density = exp(a * a * -0.5F) * 0.39894228F;
    const Real below = 1 / inverse_of_tail(a) - a * density;
    return where(x < 0, below, 1 - below);
  } else if constexpr (kActivation == Activation::gelu_tanh) {
    x = within(x, -20, 20);
    const Real gate = gate_of(x * fma(x * x, kGeluCubic, kGeluLinear));
    return fma(gate * (1 - gate) * x, fma(x * x, 3 * kGeluCubic, kGeluLinear), gate);
  } else if constexpr (kActivation == Activation::silu) {
    const Real gate = gate_of(x);
    return fma(gate * (1 - gate), within(x, -104, 20), gate);
  } else {
    return 1;
  }
}

LATENTOPS_ISA_END
