#pragma once

#include <nanobind/nanobind.h>

#include "latentops/registry.h"

namespace latentops::python {

enum class Entry {
  // From the user. Looks after autograd, and returns NotImplemented, with nothing done, for a call
  // that torch's dispatcher must see.
  direct,
  // From that dispatcher, which has done its part.
  kernel,
  // The same, with the operator's plain definition in place of its kernel.
  reference,
};

// Runs `op` with one Python value for each of its arguments, in the schema's order. An output
// given as None is allocated. Returns the outputs: None, the only one, or a tuple.
nanobind::object call_operator(const Operator& op, const nanobind::args& values, Entry entry);

}  // namespace latentops::python
