// The graph optimiser's core, for the torch front end in latentops.graph.
#pragma once

#include <nanobind/nanobind.h>

namespace latentops::python {

void bind_graph(nanobind::module_& module);

}  // namespace latentops::python
