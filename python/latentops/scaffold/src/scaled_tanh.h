#pragma once

#include <latentops/anywhere.h>
#include <latentops/runtime.h>
#include <latentops/tensor.h>

#include <cmath>
#include <string_view>

namespace scaled_tanh_op {

// A field for each argument, with its default.
struct Args {
  static constexpr std::string_view kName = "scaled_tanh";

  latentops::Tensor x{};
  double alpha = 1;
  latentops::Tensor y{};
};

template <class T>
struct Value {
  T alpha;
  LATENTOPS_ANYWHERE T operator()(T x) const { return std::tanh(alpha * x); }
};

// The gradient of x, from y and y's.
template <class T>
struct Gradient {
  T alpha;
  LATENTOPS_ANYWHERE T operator()(T y, T grad) const { return grad * alpha * (1 - y * y); }
};

// Calls body(T{}) with the C++ type of a tensor's values.
template <class Body>
void with_type_of(const latentops::Tensor& tensor, Body body) {
  tensor.dtype == latentops::DType::fp32 ? body(float{}) : body(double{});
}

void forward_on_cuda(const Args& args, const latentops::Context& context);
void backward_on_cuda(const Args& args, const Args& grad, const latentops::Context& context);

}  // namespace scaled_tanh_op
