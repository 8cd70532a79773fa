// The typed C++ API. docs/operators.md defines each operator in full.
//
//   latentops::rms_norm({.x = x, .gamma = gamma, .out = y});
//
// A call with bad arguments throws latentops::Error before it writes anything.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "latentops/error.h"
#include "latentops/export.h"
#include "latentops/registry.h"
#include "latentops/runtime.h"
#include "latentops/tensor.h"

namespace latentops {

// Where rotary pair i is read and where it is written, with h half of the width.
enum class RopeStyle : int32_t {
  pairs_to_halves,  // (2i, 2i+1) to (i, h+i)
  halves,           // (i, h+i) in place
  pairs,            // (2i, 2i+1) in place
};

enum class CacheMode : int32_t {
  norm,         // [B, N, L, D]; an index is a row of the token's own batch
  pa,           // [pages, P, N, D]; an index is a slot
  pa_bnsd,      // the same as pa
  pa_nz,        // as pa, with pages stored NZ
  pa_blk_bnsd,  // one index for each P tokens of a sequence, which names their page
  pa_blk_nz,    // as pa_blk_bnsd, with pages stored NZ
};

// out = x / sqrt(mean(x * x) + epsilon) * gamma, along the last axis.
struct RmsNormArgs {
  static constexpr std::string_view kName = "rms_norm";

  Tensor x{};      // [..., D]
  Tensor gamma{};  // [D]
  double epsilon = 1e-5;
  Tensor out{};  // as x
};
LATENTOPS_API void rms_norm(const RmsNormArgs& args, const Context& context = {});

// Rotary embedding along the last axis.
struct RopeArgs {
  static constexpr std::string_view kName = "rope";

  Tensor x{};    // [..., D], D even
  Tensor cos{};  // [..., D], broadcast against x, indexed by output position
  Tensor sin{};
  RopeStyle rope = RopeStyle::pairs_to_halves;
  Tensor out{};  // as x
};
LATENTOPS_API void rope(const RopeArgs& args, const Context& context = {});

// Normalises each token's latent into c_kv_cache, and rotates its key into k_cache.
struct KvRmsNormRopeCacheArgs {
  static constexpr std::string_view kName = "kv_rmsnorm_rope_cache";

  Tensor kv{};     // [B, N, S, Dv + Dk]
  Tensor gamma{};  // [Dv]
  Tensor cos{};    // [B or 1, N or 1, S or 1, Dk]
  Tensor sin{};
  Tensor index{};       // a negative entry skips its write
  Tensor k_cache{};     // Dk wide
  Tensor c_kv_cache{};  // Dv wide
  // An 8-bit cache stores value * scale + offset. Each has 1, D or N * D elements.
  Tensor k_rope_scale{};
  Tensor c_kv_scale{};
  Tensor k_rope_offset{};
  Tensor c_kv_offset{};
  double epsilon = 1e-5;
  CacheMode cache_mode = CacheMode::norm;
  bool is_output_kv = false;
  // With v [B, N, S, Dvalue], all of kv is normalised, its first Dk values are then rotated, and
  // that row goes to k_cache; v goes to c_kv_cache.
  Tensor v{};
  RopeStyle rope = RopeStyle::pairs_to_halves;
  // With is_output_kv: every token's two rows, [B, N, S, width] in kv's type.
  Tensor k_rope{};
  Tensor c_kv{};
};
LATENTOPS_API void kv_rmsnorm_rope_cache(const KvRmsNormRopeCacheArgs& args,
                                         const Context& context = {});

struct NormRopeReshapeParam {
  double epsilon = 1e-5;
  int64_t rotary_coeff = 2;    // the key is cut into rotary_coeff / 2 groups, rotated as halves
  int64_t precision_mode = 0;  // must be 0
};

// The same write into one buffer: a row is the normalised x, then the rotated key_rope.
struct NormRopeReshapeArgs {
  static constexpr std::string_view kName = "norm_rope_reshape";

  Tensor x{};         // [T, 1, Dv]
  Tensor gamma{};     // [Dv]
  Tensor key_rope{};  // [T, Dk]
  Tensor cos{};       // [T, Dk]
  Tensor sin{};
  Tensor slot_mapping{};  // [T]; a negative entry skips its write
  Tensor key_cache{};     // [pages, P, 1, Dv + Dk]
  NormRopeReshapeParam param{};
};
LATENTOPS_API void norm_rope_reshape(const NormRopeReshapeArgs& args, const Context& context = {});

// The types and shapes that a call's outputs must have.
template <class Args>
OutputSpecs output_specs(const Args& args) {
  return find_operator(Args::kName).output_specs(&args);
}

// The bytes that Context::workspace must hold for this call, at any alignment.
template <class Args>
size_t workspace_size(const Args& args, const Context& context = {}) {
  return find_operator(Args::kName).workspace_size(&args, context);
}

}  // namespace latentops
