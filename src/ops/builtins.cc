// Listed here, and not self-registered, because a static link drops objects that nothing names.
#include "core/builtins.h"
#include "ops/activation/op.h"
#include "ops/attention/op.h"
#include "ops/cache_copy/op.h"
#include "ops/cache_read/op.h"
#include "ops/cache_write/op.h"
#include "ops/compress/op.h"
#include "ops/conv2d_3x3/op.h"
#include "ops/embedding/op.h"
#include "ops/indexer_cache_write/op.h"
#include "ops/kv_rmsnorm_rope_cache/op.h"
#include "ops/lightning_indexer/op.h"
#include "ops/linear/op.h"
#include "ops/merge_attention/op.h"
#include "ops/mla_attention/op.h"
#include "ops/mla_layer/op.h"
#include "ops/moe/op.h"
#include "ops/norm_rope_reshape/op.h"
#include "ops/norms/op.h"
#include "ops/pack_weight/op.h"
#include "ops/rope/op.h"
#include "ops/route/op.h"
#include "ops/sigmoid/op.h"
#include "ops/sparse_mla_attention/op.h"

namespace latentops {

std::vector<Declaration> builtin_operators() {
  return {
      ops::attention::declare(),
      ops::cache_copy::declare(),
      ops::cache_read::declare(),
      ops::cache_write::declare(),
      ops::indexer_cache_write::declare(),
      ops::kv_rmsnorm_rope_cache::declare(),
      ops::lightning_indexer::declare(),
      ops::merge_attention::declare(),
      ops::mla_attention::declare(),
      ops::norm_rope_reshape::declare(),
      ops::norms::declare_rms_norm(),
      ops::rope::declare(),
      ops::sigmoid::declare(),
      ops::sparse_mla_attention::declare(),
      ops::activation::declare_gelu(),
      ops::activation::declare_silu(),
      ops::conv2d_3x3::declare(),
      ops::conv2d_3x3::declare_pack(),
      ops::norms::declare_add_rms_norm(),
      ops::norms::declare_group_norm(),
      ops::norms::declare_group_norm_silu(),
      ops::norms::declare_layer_norm(),
      ops::norms::declare_layer_norm_gelu(),
      ops::pack_weight::declare(),
      ops::pack_weight::declare_from_blocks(),
      ops::pack_weight::declare_from_scaled(),
      ops::pack_weight::declare_unpack(),
      ops::linear::declare(),
      ops::linear::declare_for_heads(),
      ops::moe::declare(),
      ops::moe::declare_gated_mlp(),
      ops::route::declare(),
      ops::embedding::declare(),
      ops::mla_layer::declare_prolog(),
      ops::mla_layer::declare_epilog(),
      ops::compress::declare(),
  };
}

}  // namespace latentops
