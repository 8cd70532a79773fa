#include "cuda/functions.h"
#include "cuda/values.h"
#include "ops/sigmoid/op.h"

namespace latentops::ops::sigmoid {
namespace {

struct Value {
  __device__ float operator()(float x, float /*unused*/) const { return cuda::sigmoid(x); }
  __device__ double operator()(double x, double /*unused*/) const {
    const double e = exp(-fabs(x));
    return (x < 0 ? e : 1) / (1 + e);
  }
};

struct Gradient {
  template <class T>
  __device__ T operator()(T y, T grad) const {
    return grad * (y * (1 - y));
  }
};

template <class Function>
void map(const cuda::Queue& queue, const Tensor& out, const Tensor& first, const Tensor& second) {
  if (out.dtype == DType::fp64)
    return cuda::map_elements<double>(queue.stream(), Function{}, out, first, second);
  cuda::map_values(queue, Function{}, out, first, second);
}

}  // namespace

void run_on_cuda(const Args& args, cuda::Queue& queue) {
  map<Value>(queue, args.y, args.x, args.x);
}

void backward_on_cuda(const Args& args, const Args& grad, cuda::Queue& queue) {
  map<Gradient>(queue, grad.x, args.y, grad.y);
}

}  // namespace latentops::ops::sigmoid
