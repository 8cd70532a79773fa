// Listed here, and not self-registered, because a static link drops objects that nothing names.
#include "core/schema.h"
#include "ops/attention/op.h"
#include "ops/cache_copy/op.h"
#include "ops/cache_read/op.h"
#include "ops/cache_write/op.h"
#include "ops/indexer_cache_write/op.h"
#include "ops/kv_rmsnorm_rope_cache/op.h"
#include "ops/lightning_indexer/op.h"
#include "ops/merge_attention/op.h"
#include "ops/mla_attention/op.h"
#include "ops/norm_rope_reshape/op.h"
#include "ops/rms_norm/op.h"
#include "ops/rope/op.h"
#include "ops/sparse_mla_attention/op.h"

namespace latentops {

std::vector<const Operator*> builtin_operators() {
  return {
      &ops::attention::definition(),
      &ops::cache_copy::definition(),
      &ops::cache_read::definition(),
      &ops::cache_write::definition(),
      &ops::indexer_cache_write::definition(),
      &ops::kv_rmsnorm_rope_cache::definition(),
      &ops::lightning_indexer::definition(),
      &ops::merge_attention::definition(),
      &ops::mla_attention::definition(),
      &ops::norm_rope_reshape::definition(),
      &ops::rms_norm::definition(),
      &ops::rope::definition(),
      &ops::sparse_mla_attention::definition(),
  };
}

}  // namespace latentops
