#pragma once

#include <latentops/tensor.h>

#include <string_view>

namespace scaled_softmax_op {

// A field for each argument, with its default.
struct Args {
  static constexpr std::string_view kName = "scaled_softmax";

  latentops::Tensor x{};
  double alpha = 1;
  latentops::Tensor y{};
};

}  // namespace scaled_softmax_op
