// The function that a product or a convolution applies to each result as it stores it.
#pragma once

#include <cstdint>

namespace latentops {

enum class Nonlinearity : int32_t { none, relu, gelu, gelu_tanh, silu };

}  // namespace latentops
