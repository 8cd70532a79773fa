#pragma once

#include <latentops/tensor.h>

#include <string_view>

namespace gated_tanh_op {

// A field for each argument, with its default.
struct Args {
  static constexpr std::string_view kName = "gated_tanh";

  latentops::Tensor gate{};
  latentops::Tensor up{};
  double alpha = 1;
  latentops::Tensor y{};
};

}  // namespace gated_tanh_op
