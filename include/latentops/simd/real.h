// Real: as many fp32 values as the target likes to work on at once, with a number's arithmetic.
#pragma once

#include <cmath>
#include <cstddef>

#include "latentops/numbers.h"

#if defined(LATENTOPS_ISA_CUDA)
#include "latentops/simd/lane.cuh"
#else
#include "latentops/simd/vectors.h"
#endif

#if defined(__FAST_MATH__) || defined(__ASSOCIATIVE_MATH__) || __FINITE_MATH_ONLY__
#error "-ffast-math would optimise away the roundings that exp and its kin are made of"
#endif

#if defined(LATENTOPS_ISA_CUDA)
#define LATENTOPS_FOR_EACH_CHAIN for (int i = 0; i < kChains; ++i)
#else
#define LATENTOPS_FOR_EACH_CHAIN _Pragma("GCC unroll 8") for (int i = 0; i < kChains; ++i)
#endif

// The body of a function that returns a Real or a Mask, from the expression for its vector i.
#define LATENTOPS_EACH_CHAIN(Type, expression)         \
  Type result;                                         \
  LATENTOPS_FOR_EACH_CHAIN result.v[i] = (expression); \
  return result

LATENTOPS_ISA_BEGIN

// Only the names in `kit` are public. A call with a Real finds this namespace alone, so no helper
// of ours can be chosen in place of a plug-in's own function.
namespace kit {

struct Real {
  Real() = default;
  // Every value is this one. It is implicit, so that a formula may say 1 - y * y.
  LATENTOPS_INLINE Real(float value) {
    LATENTOPS_FOR_EACH_CHAIN v[i] = splat(value);  // NOLINT(modernize-loop-convert): it is unrolled
  }

  Vec v[kChains];
};

// What a comparison gives for each value.
struct Mask {
  decltype(Vec{} < Vec{}) v[kChains];
};

// What a function returns to a loop with several outputs, as in: return Outputs{a, b};
template <size_t kCount>
struct Outputs {
  Real values[kCount];
};
template <class... Values>
Outputs(Values...) -> Outputs<sizeof...(Values)>;

#define LATENTOPS_OPERATOR(Result, Operand, sign)               \
  LATENTOPS_INLINE Result operator sign(Operand a, Operand b) { \
    LATENTOPS_EACH_CHAIN(Result, a.v[i] sign b.v[i]);           \
  }
LATENTOPS_OPERATOR(Real, Real, +)
LATENTOPS_OPERATOR(Real, Real, -)
LATENTOPS_OPERATOR(Real, Real, *)
LATENTOPS_OPERATOR(Real, Real, /)
LATENTOPS_OPERATOR(Mask, Real, <)
LATENTOPS_OPERATOR(Mask, Real, <=)
LATENTOPS_OPERATOR(Mask, Real, >)
LATENTOPS_OPERATOR(Mask, Real, >=)
LATENTOPS_OPERATOR(Mask, Real, ==)
LATENTOPS_OPERATOR(Mask, Real, !=)
LATENTOPS_OPERATOR(Mask, Mask, &&)
LATENTOPS_OPERATOR(Mask, Mask, ||)
#undef LATENTOPS_OPERATOR

LATENTOPS_INLINE Real operator-(Real x) { LATENTOPS_EACH_CHAIN(Real, -x.v[i]); }
LATENTOPS_INLINE Mask operator!(Mask mask) { LATENTOPS_EACH_CHAIN(Mask, !mask.v[i]); }
LATENTOPS_INLINE Real& operator+=(Real& a, Real b) { return a = a + b; }
LATENTOPS_INLINE Real& operator-=(Real& a, Real b) { return a = a - b; }
LATENTOPS_INLINE Real& operator*=(Real& a, Real b) { return a = a * b; }
LATENTOPS_INLINE Real& operator/=(Real& a, Real b) { return a = a / b; }

LATENTOPS_INLINE Real where(Mask mask, Real yes, Real no) {
  LATENTOPS_EACH_CHAIN(Real, mask.v[i] ? yes.v[i] : no.v[i]);
}

}  // namespace kit
using namespace kit;

// A macro, since a function from outside the instruction set's code could not return a vector.
#define LATENTOPS_BITS(Type, value) __builtin_bit_cast(Type, value)

// These two keep a NaN in x.
LATENTOPS_INLINE Real at_most(Real x, Real limit) {
  LATENTOPS_EACH_CHAIN(Real, at_most(x.v[i], limit.v[i]));
}
LATENTOPS_INLINE Real at_least(Real x, Real limit) {
  LATENTOPS_EACH_CHAIN(Real, at_least(x.v[i], limit.v[i]));
}
LATENTOPS_INLINE Real within(Real x, float least, float most) {
  return at_most(at_least(x, least), most);
}

// Inside `kit`, the name fma means only the one for Reals.
LATENTOPS_INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return fma(a, b, c); }

namespace kit {

// a * b + c. It is rounded once, except by the portable kernels.
LATENTOPS_INLINE Real fma(Real a, Real b, Real c) {
  LATENTOPS_EACH_CHAIN(Real, multiply_add(a.v[i], b.v[i], c.v[i]));
}
using std::abs;  // Or abs(0.5F) would be C's, which takes an int.
LATENTOPS_INLINE Real abs(Real x) {
  LATENTOPS_EACH_CHAIN(Real, LATENTOPS_BITS(Vec, LATENTOPS_BITS(Words, x.v[i]) & 0x7fffffff));
}
LATENTOPS_INLINE Real sqrt(Real x) { LATENTOPS_EACH_CHAIN(Real, square_root(x.v[i])); }

// A NaN in either operand is the result, as in NumPy and torch.
LATENTOPS_INLINE Real min(Real a, Real b) { return where(b != b, b, at_most(a, b)); }
LATENTOPS_INLINE Real max(Real a, Real b) { return where(b != b, b, at_least(a, b)); }

}  // namespace kit

LATENTOPS_INLINE Real filled(Vec value) { LATENTOPS_EACH_CHAIN(Real, value); }

// For the loops: the two ways to reduce a row, and a function's results in one form.
struct Sum {
  static constexpr float kIdentity = 0;
  LATENTOPS_INLINE static Real of(Real a, Real b) { return a + b; }
};
struct Maximum {
  static constexpr float kIdentity = -kInfinity;
  LATENTOPS_INLINE static Real of(Real a, Real b) { return max(a, b); }
};

LATENTOPS_INLINE Outputs<1> as_outputs(Real only) { return {only}; }
template <size_t kCount>
LATENTOPS_INLINE Outputs<kCount> as_outputs(Outputs<kCount> several) {
  return several;
}

LATENTOPS_ISA_END
