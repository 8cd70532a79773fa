// The activations, norms and convolution of diffusion models. ops.h includes this.
#pragma once

#include <cstdint>
#include <string_view>

#include "latentops/export.h"
#include "latentops/nonlinearity.h"
#include "latentops/runtime.h"
#include "latentops/tensor.h"

namespace latentops {

// Of GELU.
enum class Approximation : int32_t { none, tanh };

// out = x * P(N < x), for a standard normal N.
struct GeluArgs {
  static constexpr std::string_view kName = "gelu";

  Tensor x{};
  Approximation approximate = Approximation::none;
  Tensor out{};  // as x
};
LATENTOPS_API void gelu(const GeluArgs& args, const Context& context = {});

// out = x * sigmoid(x).
struct SiluArgs {
  static constexpr std::string_view kName = "silu";

  Tensor x{};
  Tensor out{};  // as x
};
LATENTOPS_API void silu(const SiluArgs& args, const Context& context = {});

// sum = x + residual, and out is the rms_norm of that before it is rounded.
struct AddRmsNormArgs {
  static constexpr std::string_view kName = "add_rms_norm";

  Tensor x{};         // [..., D]
  Tensor residual{};  // as x
  Tensor gamma{};     // [D]
  double epsilon = 1e-5;
  Tensor out{};  // as x
  Tensor sum{};
};
LATENTOPS_API void add_rms_norm(const AddRmsNormArgs& args, const Context& context = {});

// out = (x - mean) / sqrt(variance + epsilon) * weight + bias, along the last axis.
struct LayerNormArgs {
  static constexpr std::string_view kName = "layer_norm";

  Tensor x{};       // [..., D]
  Tensor weight{};  // [D]; either may be absent
  Tensor bias{};
  double epsilon = 1e-5;
  Tensor out{};  // as x
};
LATENTOPS_API void layer_norm(const LayerNormArgs& args, const Context& context = {});

// The gelu of that.
struct LayerNormGeluArgs {
  static constexpr std::string_view kName = "layer_norm_gelu";

  Tensor x{};       // [..., D]
  Tensor weight{};  // [D]; either may be absent
  Tensor bias{};
  double epsilon = 1e-5;
  Approximation approximate = Approximation::none;
  Tensor out{};  // as x
};
LATENTOPS_API void layer_norm_gelu(const LayerNormGeluArgs& args, const Context& context = {});

// As layer_norm, with a mean and a variance for each group of channels of each image.
struct GroupNormArgs {
  static constexpr std::string_view kName = "group_norm";

  Tensor x{};          // [B, ..., C]
  int64_t groups = 0;  // divides C
  Tensor weight{};     // [C]; either may be absent
  Tensor bias{};
  double epsilon = 1e-5;
  Tensor out{};  // as x
};
LATENTOPS_API void group_norm(const GroupNormArgs& args, const Context& context = {});

// The silu of that.
struct GroupNormSiluArgs {
  static constexpr std::string_view kName = "group_norm_silu";

  Tensor x{};          // [B, ..., C]
  int64_t groups = 0;  // divides C
  Tensor weight{};     // [C]; either may be absent
  Tensor bias{};
  double epsilon = 1e-5;
  Tensor out{};  // as x
};
LATENTOPS_API void group_norm_silu(const GroupNormSiluArgs& args, const Context& context = {});

// The Winograd transform of the weights, for the instruction set in use.
struct PackConv2d3x3Args {
  static constexpr std::string_view kName = "pack_conv2d_3x3";

  Tensor weight{};  // [Cout, Cin, 3, 3]
  Tensor out{};     // [Cout, Cin + 1, 36] in fp32, dense, in an order of its own
};
LATENTOPS_API void pack_conv2d_3x3(const PackConv2d3x3Args& args, const Context& context = {});

// out = nonlinearity(convolution + bias + residual), rounded once. The convolution is torch's with
// stride 1, on channels-last images.
struct Conv2d3x3Args {
  static constexpr std::string_view kName = "conv2d_3x3";

  Tensor x{};           // [B, height, width, Cin]
  Tensor weight{};      // [Cout, Cin, 3, 3], or packed
  Tensor bias{};        // [Cout]; may be absent
  int64_t padding = 1;  // or 0
  Tensor out{};         // [B, height + 2 * padding - 2, width + 2 * padding - 2, Cout]
  Tensor residual{};    // as `out`; may be absent
  Nonlinearity nonlinearity = Nonlinearity::none;
};
LATENTOPS_API void conv2d_3x3(const Conv2d3x3Args& args, const Context& context = {});

}  // namespace latentops
