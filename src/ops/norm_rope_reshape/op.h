#pragma once

#include "latentops/ops.h"

namespace latentops::ops::norm_rope_reshape {

using Args = NormRopeReshapeArgs;

Declaration declare();

void reference(const Args& args);

}  // namespace latentops::ops::norm_rope_reshape
