// Functions of fp32 values, for every back end. Include it inside the back end's namespace, which
// gives LATENTOPS_REAL_FUNCTION, and Real with arithmetic, filled, fma, at_most, at_least and
// low_bits_as_exponent. The two limits keep a NaN.

// 1 / (1 + exp(-x)), within 2.5 units in the last place. Above and below are scaled by 2^-64, so
// that nothing overflows, and a subnormal result is rounded once.
LATENTOPS_REAL_FUNCTION Real sigmoid(Real x) {
  x = at_most(at_least(x, filled(-104)), filled(20));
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
  return filled(0x1p-64F) / fma(power, low_bits_as_exponent(shifted), filled(0x1p-64F));
}
