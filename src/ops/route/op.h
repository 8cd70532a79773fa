#pragma once

#include "latentops/ops.h"

namespace latentops::ops::route {

Declaration declare();

size_t cpu_workspace(const RouteArgs& args, const Context& context);
void run_on_cpu(const RouteArgs& args, const Context& context);

}  // namespace latentops::ops::route
