#pragma once

#include "latentops/ops.h"

namespace latentops::ops::mla_attention {

using Args = MlaAttentionArgs;

const Operator& definition();

}  // namespace latentops::ops::mla_attention
