// sigmoid of fp16, bf16 and fp32, in the loops that plug-ins have.
#include "latentops/ops.h"
#include "latentops/simd.h"

LATENTOPS_SIMD_BEGIN

void sigmoid_forward(const SigmoidArgs& args, const Context& context) {
  map_values(
      context, context.tiles[0], {args.y}, {args.x},
      LATENTOPS_LAMBDA(Real x) { return sigmoid(x); });
}

void sigmoid_backward(const SigmoidArgs& args, const SigmoidArgs& grad, const Context& context) {
  map_values(
      context, context.tiles[0], {grad.x}, {args.y, grad.y},
      LATENTOPS_LAMBDA(Real y, Real dy) { return dy * (y * (1 - y)); });
}

LATENTOPS_SIMD_END

LATENTOPS_SIMD_KERNELS(latentops::SigmoidArgs, sigmoid_forward, sigmoid_backward)
