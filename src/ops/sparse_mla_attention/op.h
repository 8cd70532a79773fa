#pragma once

#include "latentops/ops.h"

namespace latentops::ops::sparse_mla_attention {

using Args = SparseMlaAttentionArgs;

Declaration declare();

}  // namespace latentops::ops::sparse_mla_attention
