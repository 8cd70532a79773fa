#pragma once

#include "latentops/ops.h"

namespace latentops::ops::mla_attention {

using Args = MlaAttentionArgs;

Declaration declare();

}  // namespace latentops::ops::mla_attention
