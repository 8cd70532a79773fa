#pragma once

#include "latentops/layer_ops.h"

namespace latentops::ops::mla_layer {

Declaration declare_prolog();
Declaration declare_epilog();

}  // namespace latentops::ops::mla_layer
