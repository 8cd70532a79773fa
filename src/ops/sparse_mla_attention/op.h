#pragma once

#include "latentops/ops.h"

namespace latentops::ops::sparse_mla_attention {

using Args = SparseMlaAttentionArgs;

const Operator& definition();

}  // namespace latentops::ops::sparse_mla_attention
