// Linear layers and experts from packed weights. ops.h includes this; docs/weights.md explains it.
#pragma once

#include <cstdint>
#include <limits>
#include <string_view>

#include "latentops/export.h"
#include "latentops/nonlinearity.h"
#include "latentops/runtime.h"
#include "latentops/tensor.h"

namespace latentops {

enum class WeightFormat : int32_t {
  fp32,
  fp16,
  bf16,
  q8_0,  // These seven are GGUF's.
  q4_0,
  q5_0,
  q4_k,
  q5_k,
  q6_k,
  mxfp4,
  int4_g32,  // with bf16 scales
  int4_g32_fp16,
  int4_g32_fp32,
  fp8_block,
  plain,  // Not packed: row-major floats, which are read in place.
};

// E matrices of [rows, columns], as one of the three packing operators has made them. The bytes are
// the same on every CPU.
struct PackedWeight {
  // uint8 [E, ceil(rows / 16), the bytes of 16 rows], or if it is `plain`, floats
  // [(E,) rows, columns]. The last axis is dense.
  Tensor data{};
  WeightFormat format = WeightFormat::fp32;
  int64_t rows = 0;
  int64_t columns = 0;
};

// What is done to x before a product.
enum class Activations : int32_t {
  automatic,  // int8 for the integer and 4-bit formats, and otherwise exact
  exact,
  int8,  // Each 32 values are rounded against their largest magnitude.
};

// Rounds floats to fp32, fp16, bf16, q8_0 or q4_0.
struct PackWeightArgs {
  static constexpr std::string_view kName = "pack_weight";

  Tensor weight{};  // [N, K] or [E, N, K]
  WeightFormat format = WeightFormat::fp32;
  Tensor out{};  // a PackedWeight's data
};
LATENTOPS_API void pack_weight(const PackWeightArgs& args, const Context& context = {});

// Repacks a GGUF tensor, without loss.
struct PackBlocksArgs {
  static constexpr std::string_view kName = "pack_blocks";

  Tensor blocks{};  // uint8 [(E,) N, the bytes of a row]
  WeightFormat format = WeightFormat::q8_0;
  Tensor out{};
};
LATENTOPS_API void pack_blocks(const PackBlocksArgs& args, const Context& context = {});

// Repacks a safetensors checkpoint's values and scales, without loss.
struct PackScaledArgs {
  static constexpr std::string_view kName = "pack_scaled";

  // int4_g32:   int32 [(E,) N, K / 8],         and floats [(E,) N, K / 32]
  // mxfp4:      uint8 or int8 [(E,) N, K / 2], and uint8 [(E,) N, K / 32]
  // fp8_block:  fp8_e4m3fn [(E,) N, K],        and floats [(E,) ceil(N / 128), ceil(K / 128)]
  Tensor values{};
  Tensor scales{};
  WeightFormat format = WeightFormat::fp8_block;
  Tensor out{};
};
LATENTOPS_API void pack_scaled(const PackScaledArgs& args, const Context& context = {});

struct UnpackWeightArgs {
  static constexpr std::string_view kName = "unpack_weight";

  PackedWeight weight{};
  Tensor out{};  // fp32 [E, N, K]
};
LATENTOPS_API void unpack_weight(const UnpackWeightArgs& args, const Context& context = {});

// out[t] = the row ids[t] of the weight.
struct EmbeddingArgs {
  static constexpr std::string_view kName = "embedding";

  Tensor ids{};           // [T]
  PackedWeight weight{};  // one matrix [N, K]
  DType dtype = DType::fp32;
  Tensor out{};  // [T, K]
};
LATENTOPS_API void embedding(const EmbeddingArgs& args, const Context& context = {});

// out = nonlinearity(x weight^T + bias + residual), rounded once.
struct LinearArgs {
  static constexpr std::string_view kName = "linear";

  Tensor x{};             // [..., K]
  PackedWeight weight{};  // one matrix [N, K]
  Tensor bias{};          // [N]; may be absent
  Activations activations = Activations::automatic;
  Tensor out{};       // [..., N]
  Tensor residual{};  // as `out`; may be absent
  Nonlinearity nonlinearity = Nonlinearity::none;
};
LATENTOPS_API void linear(const LinearArgs& args, const Context& context = {});

// A product for each head. Head h has R rows of the weight, and W[h] is N of those, from first_row
// on. out[..., h, :] = x[..., h, :] W[h]^T, or if it is `transposed`, x[..., h, :] W[h].
struct HeadLinearArgs {
  static constexpr std::string_view kName = "head_linear";

  Tensor x{};             // [..., H, K]; transposed, [..., H, N]
  PackedWeight weight{};  // one matrix [H * R, K], or H of [R, K]
  int64_t first_row = 0;
  int64_t rows = 0;         // N
  bool transposed = false;  // Then x is never rounded.
  Activations activations = Activations::automatic;
  Tensor out{};  // [..., H, N]; transposed, [..., H, K]
};
LATENTOPS_API void head_linear(const HeadLinearArgs& args, const Context& context = {});

// out = down (silu(gate x) * (up x)). With a limit, gate x is first cut off at it, and up x at it
// and at its negative.
struct GatedMlpArgs {
  static constexpr std::string_view kName = "gated_mlp";

  Tensor x{};              // [..., D]
  PackedWeight gate_up{};  // one matrix [2 * I, D], with the gate first
  PackedWeight down{};     // one matrix [D, I]
  Activations activations = Activations::automatic;
  double limit = std::numeric_limits<double>::quiet_NaN();  // NaN means none
  Tensor out{};                                             // as x
};
LATENTOPS_API void gated_mlp(const GatedMlpArgs& args, const Context& context = {});

// out[t] = the sum over j of expert_weights[t, j] * the gated_mlp of x[t] by expert_ids[t, j].
struct MoeArgs {
  static constexpr std::string_view kName = "moe";

  Tensor x{};               // [T, D]
  PackedWeight gate_up{};   // E of [2 * I, D]
  PackedWeight down{};      // E of [D, I]
  Tensor expert_ids{};      // [T, k]; a negative one is skipped
  Tensor expert_weights{};  // [T, k]
  Activations activations = Activations::automatic;
  double limit = std::numeric_limits<double>::quiet_NaN();
  Tensor out{};  // as x
};
LATENTOPS_API void moe(const MoeArgs& args, const Context& context = {});

// What a router makes of its logits.
enum class RouterScoring : int32_t { softmax, sigmoid, sqrt_softplus };
// How a group of experts is ranked: by the sum of its two best, or by its best.
enum class GroupScore : int32_t { top2, max };

// Chooses each token's experts by score + bias, from the best top_groups of the groups. Their
// weights are their scores, divided by the sum of those if `normalize` is set, times `scale`.
struct RouteArgs {
  static constexpr std::string_view kName = "route";

  Tensor logits{};  // [..., E]
  int64_t top_k = 0;
  Tensor bias{};  // [E]; may be absent
  RouterScoring scoring = RouterScoring::softmax;
  int64_t groups = 1;
  int64_t top_groups = 1;
  GroupScore group_score = GroupScore::top2;
  bool normalize = false;
  double scale = 1;
  Tensor expert_ids{};      // int64 [..., top_k], the best first; of equals, the lowest
  Tensor expert_weights{};  // fp32 [..., top_k]
};
LATENTOPS_API void route(const RouteArgs& args, const Context& context = {});

}  // namespace latentops
