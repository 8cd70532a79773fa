#pragma once

#include "latentops/ops.h"

namespace latentops::ops::cache_write {

using Args = CacheWriteArgs;

const Operator& definition();

void reference(const Args& args);

}  // namespace latentops::ops::cache_write
