#pragma once

#include "latentops/ops.h"

namespace latentops::ops::cache_write {

using Args = CacheWriteArgs;

Declaration declare();

void reference(const Args& args);

}  // namespace latentops::ops::cache_write
