#pragma once

#include "latentops/ops.h"

namespace latentops::ops::attention {

using Args = AttentionArgs;

const Operator& definition();

}  // namespace latentops::ops::attention
