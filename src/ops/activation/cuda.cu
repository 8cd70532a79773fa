#include "cuda/functions.h"
#include "cuda/values.h"
#include "ops/activation/op.h"

namespace latentops::ops::activation {
namespace {

struct Function {
  Activation activation;
  bool is_gradient;

  __device__ float operator()(float x, float grad) const {
    return is_gradient ? grad * cuda::slope_at(activation, x) : cuda::activate(activation, x);
  }
};

}  // namespace

void run_on_cuda(Activation activation, const Tensor& out, const Tensor& x, const Tensor* grad,
                 const cuda::Queue& queue) {
  cuda::map_values(queue, Function{activation, grad != nullptr}, out, x,
                   grad != nullptr ? *grad : x);
}

}  // namespace latentops::ops::activation
