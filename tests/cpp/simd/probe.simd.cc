// Only the public names of latentops/simd.h, as a plug-in would use them.
#include "probe.h"

#include "latentops/simd.h"

LATENTOPS_SIMD_BEGIN

using test::Probe;

LATENTOPS_FUNCTION Real function_of(Probe probe, Real x) {
  switch (probe) {
    case Probe::exp: return exp(x);
    case Probe::log: return log(x);
    case Probe::tanh: return tanh(x);
    case Probe::erf: return erf(x);
    case Probe::sigmoid: return sigmoid(x);
    default: return sqrt(x);
  }
}

LATENTOPS_FUNCTION Real bit(Mask mask, int place) {
  return where(mask, static_cast<float>(1 << place), 0);
}

// The library has a private function of this name, which would match better, and give a + b.
LATENTOPS_FUNCTION Real polynomial(Real x, Real constant, Real slope) {
  return fma(slope, x, constant);
}

LATENTOPS_FUNCTION Outputs<2> results_of(Probe probe, Real a, Real b) {
  if (probe == Probe::extremes) return {min(a, b), max(a, b)};
  if (probe == Probe::comparisons) {
    return {bit(a < b, 0) + bit(a <= b, 1) + bit(a > b, 2) + bit(a >= b, 3) + bit(a == b, 4) +
                bit(a != b, 5),
            bit(a > 0 && b > 0, 0) + bit(a > 0 || b > 0, 1) + bit(!(a > 0), 2)};
  }
  Real half = -b;
  half += a;
  half *= abs(-0.5F);
  return {polynomial(a, 1.0F, b), abs(half)};
}

void run_probe(const test::ProbeArgs& args, const Context& context) {
  const auto probe = Probe{args.probe};
  const auto one = LATENTOPS_LAMBDA(Real x) { return function_of(probe, x); };
  const auto two = LATENTOPS_LAMBDA(Real a, Real b) { return results_of(probe, a, b); };
  const auto each_row = LATENTOPS_LAMBDA(const auto& row) {
    // Neither function gives its reduction's identity for the zeros past the row's end.
    const Real mean = row.sum([](Real a, Real /*b*/) { return a + 1; }) / row.width();
    const Real top = row.max([](Real a, Real b) { return a * b - 5; });
    row.store([=](Real a, Real b) { return Outputs{a * b - mean, top}; });
  };
  const auto running_sum = LATENTOPS_LAMBDA(const auto& row) {
    const Real sum = row.sum([](Real a, Real /*before*/) { return a; });
    row.store([=](Real a, Real before) { return Outputs{a + before, before + sum}; });
  };
  constexpr int64_t kGrain = 64;
  const Tensor& input = args.in_place ? args.first : args.a;
  if (probe <= Probe::sqrt) return map_values(context, kGrain, {args.first}, {input}, one);
  if (probe == Probe::running_sum)
    return map_rows(context, kGrain, {args.first, args.second}, {input, args.second}, running_sum);
  if (probe == Probe::rows)
    return map_rows(context, kGrain, {args.first, args.second}, {input, args.b}, each_row);
  map_values(context, kGrain, {args.first, args.second}, {input, args.b}, two);
}

LATENTOPS_SIMD_END

LATENTOPS_SIMD_KERNELS(latentops::test::ProbeArgs, run_probe)
