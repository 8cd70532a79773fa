// gelu and silu.
#pragma once

#include <array>

#include "core/activation.h"
#include "latentops/declaration.h"
#include "latentops/ops.h"

namespace latentops::ops::activation {

inline constexpr std::array<Choice, 2> kApproximations = {{{"none", 0}, {"tanh", 1}}};

inline Activation gelu_by(Approximation approximation) {
  return approximation == Approximation::tanh ? Activation::gelu_tanh : Activation::gelu;
}

Declaration declare_gelu();
Declaration declare_silu();

}  // namespace latentops::ops::activation
