// The CPU's source serves CUDA too, except in fp64.
#define LATENTOPS_ISA_CUDA
#include "ops/sigmoid/kernels.simd.cc"  // NOLINT(bugprone-suspicious-include)
#include "ops/sigmoid/op.h"

namespace latentops::ops::sigmoid {
namespace {

struct Value {
  __device__ double operator()(double x) const {
    const double e = exp(-fabs(x));
    return (x < 0 ? e : 1) / (1 + e);
  }
};

struct Gradient {
  __device__ double operator()(double y, double grad) const { return grad * (y * (1 - y)); }
};

}  // namespace

void run_on_cuda(const Args& args, cuda::Queue& queue) {
  if (args.x.dtype != DType::fp64) return sigmoid_forward(args, {.stream = queue.stream()});
  cuda::map_elements<double>(queue.stream(), Value{}, args.y, args.x);
}

void backward_on_cuda(const Args& args, const Args& grad, cuda::Queue& queue) {
  if (args.y.dtype != DType::fp64) return sigmoid_backward(args, grad, {.stream = queue.stream()});
  cuda::map_elements<double>(queue.stream(), Gradient{}, grad.x, args.y, grad.y);
}

}  // namespace latentops::ops::sigmoid
