#pragma once

#include "latentops/ops.h"

namespace latentops::ops::indexer_cache_write {

using Args = IndexerCacheWriteArgs;

const Operator& definition();

}  // namespace latentops::ops::indexer_cache_write
