#include <nanobind/nanobind.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <exception>

#include "call.h"
#include "latentops/registry.h"
#include "latentops/runtime.h"
#include "tensors.h"
#include "torch.h"

namespace latentops::python {
namespace {

void translate_error(const std::exception_ptr& thrown, void* /*unused*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    PyErr_SetString(error.kind() == ErrorKind::type    ? PyExc_TypeError
                    : error.kind() == ErrorKind::index ? PyExc_IndexError
                                                       : PyExc_ValueError,
                    error.what());
  }
}

nb::object default_of(Call& call, const Argument& argument) {
  switch (argument.role) {
    case Role::real: return nb::cast(call.field<double>(argument));
    case Role::integer: return nb::cast(call.field<int64_t>(argument));
    case Role::flag: return nb::cast(call.field<bool>(argument));
    case Role::choice: {
      int32_t value = 0;
      std::memcpy(&value, &call.field<std::byte>(argument), sizeof value);
      return nb::cast(std::ranges::find(argument.choices, value, &Choice::value)->name);
    }
    default: return nb::none();
  }
}

nb::list describe_arguments(std::string_view name) {
  constexpr std::array kRoles = {"input", "updated", "output", "real", "integer", "flag", "choice"};
  Call defaults(find_operator(name));
  nb::list described;
  for (const Argument& argument : defaults.op().arguments) {
    described.append(nb::make_tuple(argument.name, kRoles.at(static_cast<size_t>(argument.role)),
                                    default_of(defaults, argument)));
  }
  return described;
}

nb::dict list_backends() {
  nb::dict all;
  for (const Operator* op : list_operators()) {
    nb::list devices;
    for (const Operator::Backend& backend : op->backends) devices.append(name_of(backend.device));
    all[nb::cast(op->name)] = devices;
  }
  return all;
}

nb::object bind_operator(std::string_view name) {
  return nb::cpp_function(
      [op = &find_operator(name)](const nb::args& values) { return call_operator(*op, values); });
}

}  // namespace
}  // namespace latentops::python

NB_MODULE(_native, module) {
  using namespace latentops;
  using namespace latentops::python;

  import_numpy();
  watch_for_forks();
  nb::register_exception_translator(translate_error);
  // What torch keeps alive at exit may hold our functions, and that is no leak.
  nb::set_leak_warnings(false);

  module.attr("MAX_THREADS") = kMaxThreads;
  module.def("operator", bind_operator);
  module.def("arguments", describe_arguments);
  module.def("backends", list_backends);
  module.def("version", version);
  module.def("num_threads", num_threads);
  module.def("set_num_threads", set_num_threads);
  module.def("isa", isa);
  module.def("set_max_isa", set_max_isa);
  module.def("available_isas", available_isas);
  module.def("streaming", streaming);
  module.def("set_streaming", set_streaming);
}
