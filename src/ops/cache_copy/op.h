#pragma once

#include "latentops/ops.h"

namespace latentops::ops::cache_copy {

using Args = CacheCopyArgs;

const Operator& definition();

void reference(const Args& args);

}  // namespace latentops::ops::cache_copy
