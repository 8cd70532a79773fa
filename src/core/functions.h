// Functions of fp32 values, for every back end. Include it inside the back end's namespace, after
// core/activation.h. The back end gives LATENTOPS_REAL_FUNCTION, and Real with arithmetic, filled,
// fma, at_most, at_least, magnitude, if_negative and low_bits_as_exponent. The limits keep a NaN.

// (exp(-x) + offset) * 2^-64, for x from -104 to 40. The factor keeps it from overflowing.
LATENTOPS_REAL_FUNCTION Real small_exp_of_minus(Real x, float offset) {
  const Real rounder = filled(0x1.8p23F + 127 - 64);  // leaves a biased exponent in the low bits
  const Real shifted = fma(x, filled(-std::numbers::log2e_v<float>), rounder);
  const Real whole = shifted - rounder;
  // r = x + whole * ln 2, where the first product is exact.
  const Real rough = fma(whole, filled(0x1.62e4p-1F), x);  // NOLINT(modernize-use-std-numbers)
  const Real r = fma(whole, filled(0x1.7f7d1cp-20F), rough);
  Real power = fma(r, filled(1.38145177e-3F), filled(-8.36875603e-3F));  // exp(-r), within 4e-9
  power = fma(power, r, filled(4.16683918e-2F));
  power = fma(power, r, filled(-0.166665203F));
  power = fma(power, r, filled(0.499999934F));
  power = fma(fma(power, r, filled(-1)), r, filled(1));
  return fma(power, low_bits_as_exponent(shifted), filled(offset * 0x1p-64F));
}

// 2^f * scale for |f| <= 1/2, within 2e-7. It is exactly `scale` at 0. That is a constant power of
// two, which the compiler folds into the coefficients.
LATENTOPS_REAL_FUNCTION Real two_to_the_fraction(Real f, float scale = 1) {
  Real power = fma(f, filled(1.3264727e-3F * scale), filled(9.6715130e-3F * scale));
  power = fma(power, f, filled(5.5507337e-2F * scale));
  power = fma(power, f, filled(2.4022242e-1F * scale));
  power =
      fma(power, f, filled(6.9314698e-1F * scale));  // NOLINT(modernize-use-std-numbers): fitted
  return fma(power, f, filled(scale));
}

LATENTOPS_REAL_FUNCTION Real within(Real x, float least, float most) {
  return at_most(at_least(x, filled(least)), filled(most));
}

// 1 / (1 + exp(-x)), within 2.5 units in the last place. A subnormal result is rounded once.
LATENTOPS_REAL_FUNCTION Real sigmoid(Real x) {
  return filled(0x1p-64F) / small_exp_of_minus(within(x, -104, 20), 1);
}

// The same within 2e-6, in fewer steps: for a gate, which multiplies a value that has errors of its
// own.
LATENTOPS_REAL_FUNCTION Real gate_of(Real x) {
  x = within(x, -104, 20);
  const Real rounder = filled(0x1.8p23F + 127 - 64);
  const Real shifted = fma(x, filled(-std::numbers::log2e_v<float>), rounder);
  const Real f = fma(x, filled(-std::numbers::log2e_v<float>), rounder - shifted);
  return filled(0x1p-64F) /
         fma(two_to_the_fraction(f), low_bits_as_exponent(shifted), filled(0x1p-64F));
}

// 1 / P(N < -a) for a normal N and a >= 0, as the 16th power of a polynomial, which is cheaper than
// an exponential. It is within 3e-6 up to a = 4. Beyond 4.7, where it is not within 1e-5, a / it is
// within 1e-10.
LATENTOPS_REAL_FUNCTION Real inverse_of_tail(Real a) {
  Real root = fma(a, filled(1.68028635e-7F), filled(-1.28174156e-6F));
  root = fma(root, a, filled(8.82115091e-6F));
  root = fma(root, a, filled(4.85451383e-5F));
  root = fma(root, a, filled(3.91843714e-5F));
  root = fma(root, a, filled(3.42274946e-3F));
  root = fma(root, a, filled(2.20786091e-2F));
  root = fma(root, a, filled(5.20744361e-2F));
  root = fma(root, a, filled(1.04427385F));
  root = root * root;
  root = root * root;
  root = root * root;
  return root * root;
}

// In GELU's tanh form the gate is sigmoid(x * (kGeluLinear + kGeluCubic * x^2)).
inline constexpr float kGeluLinear = 1.59576912F;
inline constexpr float kGeluCubic = 0.044715F * kGeluLinear;

template <Activation kActivation>
LATENTOPS_REAL_FUNCTION Real activate(Real x) {
  if constexpr (kActivation == Activation::gelu) {
    const Real a = at_most(magnitude(x), filled(20));
    return at_least(x, filled(0)) - a / inverse_of_tail(a);
  } else if constexpr (kActivation == Activation::gelu_tanh) {
    x = at_least(x, filled(-20));
    return x * gate_of(x * fma(x * x, filled(kGeluCubic), filled(kGeluLinear)));
  } else if constexpr (kActivation == Activation::silu) {
    return at_least(x, filled(-104)) * gate_of(x);
  } else {
    return x;
  }
}

template <Activation kActivation>
LATENTOPS_REAL_FUNCTION Real slope_of(Real x) {
  if constexpr (kActivation == Activation::gelu) {
    // The slopes at x and -x add up to 1.
    const Real a = at_most(magnitude(x), filled(8.9F));
    const Real density =
        small_exp_of_minus(a * a * filled(0.5F), 0) * filled(0x1p64F * 0.39894228F);
    const Real below = filled(1) / inverse_of_tail(a) - a * density;
    return if_negative(x, below, filled(1) - below);
  } else if constexpr (kActivation == Activation::gelu_tanh) {
    x = within(x, -20, 20);
    const Real gate = gate_of(x * fma(x * x, filled(kGeluCubic), filled(kGeluLinear)));
    return fma(gate * (filled(1) - gate) * x,
               fma(x * x, filled(3 * kGeluCubic), filled(kGeluLinear)), gate);
  } else if constexpr (kActivation == Activation::silu) {
    const Real gate = gate_of(x);
    return fma(gate * (filled(1) - gate), within(x, -104, 20), gate);
  } else {
    return filled(1);
  }
}
