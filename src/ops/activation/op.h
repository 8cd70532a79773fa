// gelu and silu.
#pragma once

#include <array>

#include "core/activation.h"
#include "cuda/queue.h"
#include "latentops/ops.h"

namespace latentops::ops::activation {

inline constexpr std::array<Choice, 2> kApproximations = {{{"none", 0}, {"tanh", 1}}};

inline Activation gelu_by(Approximation approximation) {
  return approximation == Approximation::tanh ? Activation::gelu_tanh : Activation::gelu;
}

Declaration declare_gelu();
Declaration declare_silu();

// With `grad`, it gives the gradient of x in place of the value.
void run_on_cuda(Activation activation, const Tensor& out, const Tensor& x, const Tensor* grad,
                 const cuda::Queue& queue);

}  // namespace latentops::ops::activation
