#pragma once

#include "latentops/ops.h"

namespace latentops::ops::pack_weight {

Declaration declare();
Declaration declare_from_blocks();
Declaration declare_from_scaled();
Declaration declare_unpack();

}  // namespace latentops::ops::pack_weight
