#pragma once

#include "core/builtins.h"
#include "latentops/plugin_abi.h"

namespace latentops {

// A plug-in's C structs as declarations. Throws Error for another version of the ABI.
Plugin adapt(const latentops_plugin_info* info);

}  // namespace latentops
