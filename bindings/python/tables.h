// The tables of element types and of cache formats, as Python reads them.
#pragma once

#include <nanobind/nanobind.h>

namespace latentops::python {

void bind_tables(nanobind::module_& module);

}  // namespace latentops::python
