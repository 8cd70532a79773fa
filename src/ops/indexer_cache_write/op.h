#pragma once

#include "latentops/ops.h"

namespace latentops::ops::indexer_cache_write {

using Args = IndexerCacheWriteArgs;

Declaration declare();

}  // namespace latentops::ops::indexer_cache_write
