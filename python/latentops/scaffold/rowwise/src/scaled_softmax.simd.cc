// The kernels, for each of the CPU's instruction sets and for CUDA. A Real is several fp32 values.
// Each of max, sum and store is one pass over a row, with a function of the inputs' values.
#include <latentops/simd.h>

#include "scaled_softmax.h"

LATENTOPS_SIMD_BEGIN

void forward(const scaled_softmax_op::Args& args, const Context& context) {
  const auto alpha = static_cast<float>(args.alpha);
  const auto each_row = LATENTOPS_LAMBDA(const auto& row) {
    const Real row_max = row.max([=](Real x) { return alpha * x; });
    const auto weight = [=](Real x) { return exp(alpha * x - row_max); };
    const Real inv_sum = 1 / row.sum(weight);
    row.store([=](Real x) { return weight(x) * inv_sum; });
  };
  map_rows(context, context.tiles[0], {args.y}, {args.x}, each_row);
}

// grad.y is given, and grad.x is to be filled.
void backward(const scaled_softmax_op::Args& args, const scaled_softmax_op::Args& grad,
              const Context& context) {
  const auto alpha = static_cast<float>(args.alpha);
  const auto each_row = LATENTOPS_LAMBDA(const auto& row) {
    const Real mean = row.sum([](Real y, Real dy) { return y * dy; });
    row.store([=](Real y, Real dy) { return alpha * y * (dy - mean); });
  };
  map_rows(context, context.tiles[0], {grad.x}, {args.y, grad.y}, each_row);
}

LATENTOPS_SIMD_END

LATENTOPS_SIMD_KERNELS(scaled_softmax_op::Args, forward, backward)
