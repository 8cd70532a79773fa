#pragma once

#include "latentops/ops.h"

namespace latentops::ops::cache_read {

using Args = CacheReadArgs;

Declaration declare();

void reference(const Args& args);

}  // namespace latentops::ops::cache_read
