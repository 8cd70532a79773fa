// gelu and silu.
#pragma once

#include <array>
#include <string>

#include "core/activation.h"
#include "latentops/declaration.h"
#include "latentops/ops.h"

namespace latentops::ops::activation {

inline constexpr std::array<Choice, 2> kApproximations = {{{"none", 0}, {"tanh", 1}}};

inline Activation gelu_by(Approximation approximation) {
  return approximation == Approximation::tanh ? Activation::gelu_tanh : Activation::gelu;
}

// The graph optimiser's rule for any function of single values.
std::string why_the_host_is_faster(const Tensor& x, const Site& site);

Declaration declare_gelu();
Declaration declare_silu();

}  // namespace latentops::ops::activation
