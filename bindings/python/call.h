#pragma once

#include <nanobind/nanobind.h>

#include "latentops/registry.h"

namespace latentops::python {

enum class Entry {
  // From the user. Looks after autograd, and returns NotImplemented, with nothing done, for a call
  // that torch's dispatcher must see.
  direct,
  // From that dispatcher's step for autograd, if its keys show nothing else to do: no mode, no cast
  // and no negated view. Asking torch for those would take a third of a short call.
  autograd,
  // From its last step, when it has done its part.
  kernel,
  // The same, with the operator's plain definition in place of its kernel.
  reference,
};

// Runs `op` with one Python value for each of its arguments, in the schema's order. An output
// given as None is allocated. Returns the outputs: None, the only one, or a tuple. One that was not
// asked for is None, or with `has_every_output` an empty torch tensor, as torch.ops needs.
nanobind::object call_operator(const Operator& op, const nanobind::args& values, Entry entry,
                               bool has_every_output = false);

}  // namespace latentops::python
