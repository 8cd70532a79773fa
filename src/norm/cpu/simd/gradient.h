// The backward pass of one set, with its sums in float64.
#pragma once

#include "cpu/simd/functions.h"
#include "norm/cpu/kernels.h"
#include "norm/cpu/simd/wide.h"

LATENTOPS_ISA_BEGIN

// With n the normalised x, and t its gradient, x's is (t - mean(t) - n * mean(t * n)) / deviation.
template <Activation kActivation>
void norm_gradient(const NormGradientJob& given) {
  const NormGradientJob job = given;
  const double factor = normalise_widely(job.x, job.size, job.centres, job.epsilon);
  for (int64_t d = 0; kActivation != Activation::none && d < job.size; d += kRealLanes) {
    const Real z = fma(load_real(job.x, d, Whole{}), load_real(job.weight, d, Whole{}),
                       load_real(job.bias, d, Whole{}));
    store_real(job.grad, d, Whole{}, load_real(job.grad, d, Whole{}) * slope_of<kActivation>(z));
  }
  Wide sums{};
  Wide products{};
  for (int64_t d = 0; d < job.size; d += kWideLanes) {
    const Wide grad = load_wide(job.grad + d);
    const Wide along = grad * load_wide(job.x + d);
    add_to(job.for_bias + d, grad);
    add_to(job.for_weight + d, along);
    sums += grad * load_wide(job.weight + d);
    products += along * load_wide(job.weight + d);
  }
  const double mean = job.centres ? total_of(sums) / static_cast<double>(job.size) : 0;
  const double pull = total_of(products) / static_cast<double>(job.size);
  for (int64_t d = 0; d < job.size; d += kWideLanes)
    store_narrow(job.grad + d, (load_wide(job.grad + d) * load_wide(job.weight + d) - mean -
                                load_wide(job.x + d) * pull) *
                                   factor);
}

LATENTOPS_ISA_END
