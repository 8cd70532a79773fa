// The typed C++ API. docs/operators.md defines each operator in full.
//
//   latentops::rms_norm({.x = x, .gamma = gamma, .out = y});
//
// A call with bad arguments throws latentops::Error before it writes anything.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <string_view>

#include "latentops/diffusion_ops.h"
#include "latentops/error.h"
#include "latentops/export.h"
#include "latentops/registry.h"
#include "latentops/runtime.h"
#include "latentops/tensor.h"
#include "latentops/weight_ops.h"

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
  // Applies the transpose, which undoes the rotation if cos and sin are those of an angle.
  bool inverse = false;
  // With it, cos and sin are tables [rows, D], and it holds the row for each of x's rows. Its axes
  // are x's first ones, as in [T] for [T, H, D], and any of them may be 1.
  Tensor positions{};
};
LATENTOPS_API void rope(const RopeArgs& args, const Context& context = {});

// y = 1 / (1 + exp(-x)). Its backward pass reads y alone.
struct SigmoidArgs {
  static constexpr std::string_view kName = "sigmoid";

  Tensor x{};
  Tensor y{};  // as x
};
LATENTOPS_API void sigmoid(const SigmoidArgs& args, const Context& context = {});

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

// How a LatentCache encodes a row.
enum class CacheFormat : int32_t {
  automatic,  // as its tensors' types say
  // Dv, then Dk values of that type. The 8-bit ones may be held in a uint8 tensor.
  fp32,
  fp16,
  bf16,
  fp8_e4m3fn,
  fp8_e5m2,
  int8,
  // Bytes: Dv 8-bit values, an fp32 scale for each 128 of them, then Dk bf16 values.
  fp8_ds_mla,
  int8_tiled,
  fp8_ds_mla_fp16,  // with Dk fp16 values, as vLLM's CUDA writer stores them for an fp16 model
  // DeepSeek V4's rows: Dv values and no separate rotary part. Each scale is one byte. It follows
  // its row's values, or in a planar format the values of all the page's rows.
  fp8_ds_v4,  // planar: e4m3 values with a power of two for each 64, but the last 64 in bf16
  mxfp8,      // e4m3 values with a power of two for each 32
  mxfp8_planar,
  nvfp4,  // e2m1 values with an e4m3 scale for each 16
  nvfp4_planar,
};

// The order of the values within a page.
enum class PageLayout : int32_t {
  nd,  // row after row
  nz,  // the first 32 bytes of every row, then the next 32
};

// Where the rows of a paged MLA cache lie, and how they are encoded. It owns nothing.
struct LatentCache {
  Tensor latent{};  // [pages, P, (1,) Dv]; without `rope`, the whole rows
  Tensor rope{};    // [pages, P, (1,) Dk]
  // An 8-bit part stores value * scale + offset. Each has 1 or D elements.
  Tensor latent_scale{};
  Tensor latent_offset{};
  Tensor rope_scale{};
  Tensor rope_offset{};
  // In place of those four: one element, and both parts store value / dequant_scale.
  Tensor dequant_scale{};
  int64_t latent_dim = 512;  // Dv, where `latent` holds whole rows
  CacheFormat format = CacheFormat::automatic;
  PageLayout layout = PageLayout::nd;
};

// The fused write, into a cache of any format. If the cache has no rotary part, the angles may have
// any width up to Dv: the whole row is normalised, and then that many of its last values rotated.
struct CacheWriteArgs {
  static constexpr std::string_view kName = "cache_write";

  LatentCache cache{};
  Tensor kv{};     // [T, Dv + Dk]
  Tensor gamma{};  // [Dv]; without it there is no norm
  Tensor cos{};    // [T, Dk]; without these there is no rotation
  Tensor sin{};
  Tensor slots{};  // [T]; a negative entry skips its write
  double epsilon = 1e-5;
  RopeStyle rope = RopeStyle::pairs_to_halves;
  Tensor positions{};  // [T]; with it, cos and sin are whole tables
};
LATENTOPS_API void cache_write(const CacheWriteArgs& args, const Context& context = {});

// Decodes the rows at some slots.
struct CacheReadArgs {
  static constexpr std::string_view kName = "cache_read";

  LatentCache cache{};
  Tensor slots{};  // [T]; a negative entry reads zeros
  DType dtype = DType::fp32;
  Tensor latent{};  // [T, Dv]
  Tensor rope{};    // [T, Dk]
};
LATENTOPS_API void cache_read(const CacheReadArgs& args, const Context& context = {});

// A permutation of the rotary part, with h half of its width.
enum class Reorder : int32_t {
  none,
  pairs_to_halves,  // (2i, 2i+1) to (i, h+i)
  halves_to_pairs,  // and back
};

// Reads rows from one cache and writes them to another, which may differ in layout and format.
// The target may also be the source itself. Every row is then read before any is written.
struct CacheCopyArgs {
  static constexpr std::string_view kName = "cache_copy";

  LatentCache source{};
  Tensor source_slots{};  // [T]; a negative entry reads zeros
  LatentCache target{};
  Tensor target_slots{};  // [T]; a negative entry skips its write
  Reorder reorder = Reorder::none;
};
LATENTOPS_API void cache_copy(const CacheCopyArgs& args, const Context& context = {});

// The value of a number that has not been given.
inline constexpr double kNotGiven = std::numeric_limits<double>::quiet_NaN();

// The window of a query that sees all the keys before it.
inline constexpr int64_t kNoWindow = -1;

// Two arguments are the same in all the operators of attention.
//
//   window  The query at position p sees keys p - window + 1 to p. It needs `causal`.
//   sinks   fp32 [H]: a further score for each head, with no value. The lse leaves it out.

// score = scale * (q_latent . latent + q_rope . rope), and out = softmax(score) . latent.
// A query with nothing to attend to gets zeros, and an lse of -infinity.
struct MlaAttentionArgs {
  static constexpr std::string_view kName = "mla_attention";

  Tensor q_latent{};  // [T, H, Dv], packed by sequence
  Tensor q_rope{};    // [T, H, Dk]; may be absent if Dk is 0
  LatentCache cache{};
  Tensor block_table{};      // [B, pages of a sequence]
  Tensor seq_lens{};         // [B], the queries' own tokens included
  double scale = kNotGiven;  // required
  Tensor query_lens{};       // [B]; ones if absent
  bool causal = true;
  Tensor out{};  // as q_latent
  Tensor lse{};  // [T, H] in fp32: log(sum(exp(score)))
  Tensor sinks{};
  int64_t window = kNoWindow;
};
LATENTOPS_API void mla_attention(const MlaAttentionArgs& args, const Context& context = {});

// The same over the slots that each token lists.
struct SparseMlaAttentionArgs {
  static constexpr std::string_view kName = "sparse_mla_attention";

  Tensor q_latent{};  // [T, H, Dv]
  Tensor q_rope{};    // [T, H, Dk]; may be absent if Dk is 0
  LatentCache cache{};
  Tensor slots{};            // [T, K]; a negative entry is masked
  double scale = kNotGiven;  // required
  Tensor out{};              // as q_latent
  Tensor lse{};              // [T, H] in fp32
  Tensor sinks{};
  // More keys for the same softmax, from a second cache of the same widths and any format.
  LatentCache extra_cache{};
  Tensor extra_slots{};  // [T, K2]
};
LATENTOPS_API void sparse_mla_attention(const SparseMlaAttentionArgs& args,
                                        const Context& context = {});

// out = softmax(scale * q . k + mask) . v
struct AttentionArgs {
  static constexpr std::string_view kName = "attention";

  Tensor q{};                // [B, Nq, H, D]
  Tensor k{};                // [B, Nk, Hk, D], where Hk divides H
  Tensor v{};                // [B, Nk, Hk, Dv]
  double scale = kNotGiven;  // 1 / sqrt(D) unless given
  bool causal = false;       // aligned to the end
  Tensor mask{};             // boolean (true attends) or additive; broadcasts to [B, H, Nq, Nk]
  bool return_lse = false;
  Tensor out{};  // [B, Nq, H, Dv]
  Tensor lse{};  // with return_lse: [B, Nq, H] in fp32
  Tensor sinks{};
  int64_t window = kNoWindow;
};
LATENTOPS_API void attention(const AttentionArgs& args, const Context& context = {});

// Attention over all keys, from attention over each of several parts of them.
struct MergeAttentionArgs {
  static constexpr std::string_view kName = "merge_attention";

  Tensor outs{};  // [parts, T, H, D]
  Tensor lses{};  // [parts, T, H] in fp32
  Tensor out{};   // [T, H, D]
  Tensor lse{};   // [T, H]
  Tensor sinks{};
};
LATENTOPS_API void merge_attention(const MergeAttentionArgs& args, const Context& context = {});

// Stores the keys that lightning_indexer reads.
struct IndexerCacheWriteArgs {
  static constexpr std::string_view kName = "indexer_cache_write";

  // [pages, P, D] in a float type. Or uint8 [pages, P, D + 4]: a page is P * D fp8 values, then P
  // fp32 scales.
  Tensor key_cache{};
  Tensor k{};      // [T, D]
  Tensor slots{};  // [T]; a negative entry skips its write
};
LATENTOPS_API void indexer_cache_write(const IndexerCacheWriteArgs& args,
                                       const Context& context = {});

// Each token's best keys, by score = sum over heads of weights * max(0, q . key).
struct LightningIndexerArgs {
  static constexpr std::string_view kName = "lightning_indexer";

  Tensor q{};          // [T, H, D]
  Tensor weights{};    // [T, H]
  Tensor key_cache{};  // as indexer_cache_write's
  Tensor block_table{};
  Tensor seq_lens{};
  int64_t top_k = 2048;
  Tensor query_lens{};
  bool causal = true;
  bool return_slots = false;  // in place of positions
  Tensor out{};               // [T, top_k] in int32, best first, padded with -1
};
LATENTOPS_API void lightning_indexer(const LightningIndexerArgs& args, const Context& context = {});

// Pools each group of m tokens into one entry, channel by channel:
//
//   entry = sum over the group's tokens t of softmax(gates[t] + bias[t % m]) * values[t]
//
// With `overlap` the inputs are W = 2 D wide, and the softmax has 2 m terms: the first halves of
// the previous group's tokens, and the second halves of the group's own. Otherwise W = D.
struct CompressArgs {
  static constexpr std::string_view kName = "compress";

  Tensor values{};  // [T, W], packed by sequence
  Tensor gates{};   // [T, W]
  Tensor bias{};    // [m, W]
  // fp32 [pages, P, 2 W]: each token's values and then its gates, for the calls that follow.
  Tensor state{};
  Tensor block_table{};  // [B, pages of a sequence]; the tokens of a negative entry are not kept
  Tensor seq_lens{};     // [B], this call's tokens included
  Tensor query_lens{};   // [B]; ones if absent
  bool overlap = false;
  Tensor out{};  // [T, D]: the entry for the last token of a group, and zeros for any other
};
LATENTOPS_API void compress(const CompressArgs& args, const Context& context = {});

// Runs any operator by its argument struct, a plug-in's too.
template <class Args>
void forward(const Args& args, const Context& context = {}) {
  find_operator(Args::kName, sizeof args).run(&args, context);
}

// Its backward pass. Each tensor in `grad` is the gradient of the same in `args`: give those of the
// outputs, and tensors to fill for the inputs whose gradients you want.
//
//   backward<RmsNormArgs>({.x = x, .gamma = gamma}, {.x = grad_x, .out = grad_out});
template <class Args>
void backward(const Args& args, const Args& grad, const Context& context = {}) {
  const Call call = find_operator(Args::kName, sizeof args).backward_call(&args, &grad);
  call.op().run(call.args(), context);
}

// The types and shapes that a call's outputs must have.
template <class Args>
OutputSpecs output_specs(const Args& args) {
  return find_operator(Args::kName, sizeof args).output_specs(&args);
}

// The bytes that Context::workspace must hold for this call, at any alignment.
template <class Args>
size_t workspace_size(const Args& args, const Context& context = {}) {
  return find_operator(Args::kName, sizeof args).workspace_size(&args, context);
}

}  // namespace latentops
