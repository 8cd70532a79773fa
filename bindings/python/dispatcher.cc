#include "dispatcher.h"

#include <nanobind/stl/string_view.h>

#include "call.h"
#include "gil.h"

namespace latentops::python {
namespace {

namespace nb = nanobind;

nb::object device_kernel(std::string_view name, const nb::tuple& defaults) {
  return nb::cpp_function([op = &find_operator(name), defaults](const nb::args& given) {
    return call_operator(op->latest(), {given, 0, &defaults}, Entry::kernel, true);
  });
}

// Its first argument is the call's set of dispatch keys. It leaves the call to `general` if the set
// has any but `plain_keys`, or if there is a gradient to record.
nb::object autograd_kernel(std::string_view name, const nb::tuple& defaults, uint64_t plain_keys,
                           const nb::callable& general) {
  return nb::cpp_function([op = &find_operator(name), raw = nb::str("raw_repr"), defaults,
                           plain_keys, general](const nb::args& given) {
    if ((nb::cast<uint64_t>(given[0].attr(raw)()) & ~plain_keys) == 0) {
      nb::object results =
          call_operator(op->latest(), {given, 1, &defaults}, Entry::autograd, true);
      if (!results.is(nb::not_implemented())) return results;
    }
    return parking_at_exit([&] { return general(*given); });
  });
}

}  // namespace

void bind_dispatcher(nb::module_& module) {
  module.def("device_kernel", device_kernel);
  module.def("autograd_kernel", autograd_kernel);
}

}  // namespace latentops::python
