// RMSNorm with or without a residual, and the layer and group norms with or without their
// activations.
#pragma once

#include "latentops/declaration.h"

namespace latentops::ops::norms {

Declaration declare_rms_norm();
Declaration declare_add_rms_norm();
Declaration declare_layer_norm();
Declaration declare_layer_norm_gelu();
Declaration declare_group_norm();
Declaration declare_group_norm_silu();

}  // namespace latentops::ops::norms
