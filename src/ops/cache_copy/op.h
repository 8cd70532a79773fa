#pragma once

#include "latentops/ops.h"

namespace latentops::ops::cache_copy {

using Args = CacheCopyArgs;

Declaration declare();

void reference(const Args& args);

}  // namespace latentops::ops::cache_copy
