// What a product or a convolution does to its sums as it stores them: it adds a residual, and then
// applies a nonlinearity.
#pragma once

#include <array>

#include "core/activation.h"
#include "latentops/check.h"
#include "latentops/nonlinearity.h"
#include "latentops/schema.h"

namespace latentops {

inline constexpr std::array<Choice, 5> kNonlinearities = {
    {{"none", 0}, {"relu", 1}, {"gelu", 2}, {"gelu_tanh", 3}, {"silu", 4}}};

// The last of an operator's inputs.
template <class Args>
void declare_epilogue(Schema<Args>& schema) {
  schema.start_appending();
  schema.optional_input("residual", schema.args.residual, kFloatTypes);
  schema.option("nonlinearity", schema.args.nonlinearity, kNonlinearities);
  schema.autocast(Autocast::low, schema.args.residual);
}

// `type` and `shape` are the result's.
inline void check_residual(const Tensor& residual, DType type, const Dims& shape) {
  if (!residual) return;
  check_type("residual", residual, type);
  check_shape("residual", residual, shape);
}

// The definition, in float64. NaN stays NaN.
inline double activated(Nonlinearity nonlinearity, double x) {
  switch (nonlinearity) {
    case Nonlinearity::relu: return x < 0 ? 0 : x;
    case Nonlinearity::gelu: return activated(Activation::gelu, x);
    case Nonlinearity::gelu_tanh: return activated(Activation::gelu_tanh, x);
    case Nonlinearity::silu: return activated(Activation::silu, x);
    case Nonlinearity::none: break;
  }
  return x;
}

}  // namespace latentops
