// The kernels, for each of the CPU's instruction sets and for CUDA. A Real is several fp32 values.
// The loop converts the types, follows the strides, and shares the work among threads.
#include <latentops/simd.h>

#include "gated_tanh.h"

LATENTOPS_SIMD_BEGIN

void forward(const gated_tanh_op::Args& args, const Context& context) {
  const auto alpha = static_cast<float>(args.alpha);
  const auto formula = LATENTOPS_LAMBDA(Real gate, Real up) { return tanh(alpha * gate) * up; };
  map_values(context, context.tiles[0], {args.y}, {args.gate, args.up}, formula);
}

// grad.y is given. grad.gate and grad.up are to be filled; the loop skips one that is not wanted.
void backward(const gated_tanh_op::Args& args, const gated_tanh_op::Args& grad,
              const Context& context) {
  const auto alpha = static_cast<float>(args.alpha);
  const auto formula = LATENTOPS_LAMBDA(Real gate, Real up, Real dy) {
    const Real value = tanh(alpha * gate);
    const Real slope = alpha * (1 - value * value);
    return Outputs{dy * slope * up, dy * value};
  };
  map_values(context, context.tiles[0], {grad.gate, grad.up}, {args.gate, args.up, grad.y},
             formula);
}

LATENTOPS_SIMD_END

LATENTOPS_SIMD_KERNELS(gated_tanh_op::Args, forward, backward)
