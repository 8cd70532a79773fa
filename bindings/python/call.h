#pragma once

#include <nanobind/nanobind.h>

#include "latentops/registry.h"

namespace latentops::python {

// Runs `op` with one Python value for each of its arguments, in the schema's order. An output
// given as None is allocated. Returns the outputs: None, the only one, or a tuple.
nanobind::object call_operator(const Operator& op, const nanobind::args& values);

}  // namespace latentops::python
