#pragma once

#include "latentops/ops.h"

namespace latentops::ops::attention {

using Args = AttentionArgs;

Declaration declare();

}  // namespace latentops::ops::attention
