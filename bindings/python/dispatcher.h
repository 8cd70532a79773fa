// Kernels for torch's dispatcher that run no Python code, for calls from torch.ops and compiled
// code.
#pragma once

#include <nanobind/nanobind.h>

namespace latentops::python {

void bind_dispatcher(nanobind::module_& module);

}  // namespace latentops::python
