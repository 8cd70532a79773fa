#pragma once

#include "latentops/ops.h"

namespace latentops::ops::kv_rmsnorm_rope_cache {

using Args = KvRmsNormRopeCacheArgs;

Declaration declare();

constexpr bool is_nz(CacheMode mode) {
  return mode == CacheMode::pa_nz || mode == CacheMode::pa_blk_nz;
}

constexpr bool is_by_block(CacheMode mode) {
  return mode == CacheMode::pa_blk_bnsd || mode == CacheMode::pa_blk_nz;
}

void reference(const Args& args);

}  // namespace latentops::ops::kv_rmsnorm_rope_cache
