// Python values as an operator's options, and back.
#pragma once

#include <nanobind/nanobind.h>

#include "latentops/registry.h"

namespace latentops::python {

// Throws Error if the argument takes no such value.
void set_option(Call& call, const Argument& argument, nanobind::handle value);

// A float, int or bool; a choice's own name; None for a tensor.
nanobind::object get_option(Call& call, const Argument& argument);

}  // namespace latentops::python
