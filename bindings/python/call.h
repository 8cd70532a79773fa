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

// A call's values, in the schema's order: those of `given` from `first` on, and then any `defaults`
// for the rest. torch leaves out the last values where they have their defaults. It is a view: both
// tuples must outlive it.
struct ArgumentValues {
  const nanobind::tuple& given;
  size_t first = 0;
  const nanobind::tuple* defaults = nullptr;  // one for every argument

  size_t size() const { return defaults != nullptr ? defaults->size() : given.size() - first; }
  nanobind::handle operator[](size_t i) const {
    return defaults == nullptr || first + i < given.size() ? given[first + i] : (*defaults)[i];
  }
};

// Runs `op` with one Python value for each of its arguments. An output given as None is allocated.
// Returns the outputs: None, the only one, or a tuple. One that was not asked for is None, or with
// `has_every_output` an empty torch tensor, as torch.ops needs.
nanobind::object call_operator(const Operator& op, const ArgumentValues& values, Entry entry,
                               bool has_every_output = false);

}  // namespace latentops::python
