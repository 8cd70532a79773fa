// gelu and silu, in the loops that plug-ins have.
#include "core/functions.h"
#include "latentops/simd.h"
#include "ops/activation/op.h"

LATENTOPS_SIMD_BEGIN

template <Activation kActivation, class Args>
void activation_forward(const Args& args, const Context& context) {
  map_values(
      context, context.tiles[0], {args.out}, {args.x},
      LATENTOPS_LAMBDA(Real x) { return LATENTOPS_ISA_NAMESPACE::activate<kActivation>(x); });
}

template <Activation kActivation, class Args>
void activation_backward(const Args& args, const Args& grad, const Context& context) {
  map_values(
      context, context.tiles[0], {grad.x}, {args.x, grad.out}, LATENTOPS_LAMBDA(Real x, Real dy) {
        return dy * LATENTOPS_ISA_NAMESPACE::slope_of<kActivation>(x);
      });
}

void gelu_forward(const GeluArgs& args, const Context& context) {
  if (args.approximate == Approximation::tanh)
    return activation_forward<Activation::gelu_tanh>(args, context);
  activation_forward<Activation::gelu>(args, context);
}

void gelu_backward(const GeluArgs& args, const GeluArgs& grad, const Context& context) {
  if (args.approximate == Approximation::tanh)
    return activation_backward<Activation::gelu_tanh>(args, grad, context);
  activation_backward<Activation::gelu>(args, grad, context);
}

LATENTOPS_SIMD_END

LATENTOPS_SIMD_KERNELS(latentops::GeluArgs, gelu_forward, gelu_backward)
LATENTOPS_SIMD_KERNELS(latentops::SiluArgs, activation_forward<latentops::Activation::silu>,
                       activation_backward<latentops::Activation::silu>)
