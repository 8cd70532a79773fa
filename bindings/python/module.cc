#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <exception>
#include <system_error>

#include "call.h"
#include "cuda/clock.h"
#include "dispatcher.h"
#include "gil.h"
#include "graph.h"
#include "kit.h"
#include "latentops/registry.h"
#include "latentops/runtime.h"
#include "schema.h"
#include "tables.h"
#include "tensors.h"
#include "torch.h"

namespace latentops::python {
namespace {

PyObject* exception_for(ErrorKind kind) {
  switch (kind) {
    case ErrorKind::type: return PyExc_TypeError;
    case ErrorKind::value: return PyExc_ValueError;
    case ErrorKind::index: return PyExc_IndexError;
    case ErrorKind::plugin:
    case ErrorKind::device: break;
  }
  return PyExc_RuntimeError;
}

void translate_error(const std::exception_ptr& thrown, void* /*unused*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Interrupted&) {
    return;  // The signal handler's exception is set already.
  } catch (const Error& error) {
    PyErr_SetObject(exception_for(error.kind()), lenient_text(error.what()).ptr());
  } catch (const std::system_error& error) {
    PyErr_SetObject(PyExc_OSError,
                    nb::make_tuple(error.code().value(), lenient_text(error.what())).ptr());
  }
}

nb::dict list_backends() {
  nb::dict all;
  for (const Operator* op : list_operators()) {
    nb::list devices;
    for (const Pass::Backend& backend : op->forward.backends)
      devices.append(name_of(backend.device));
    all[nb::cast(op->name)] = devices;
  }
  return all;
}

// A function that says whether the stream has done what it has been given so far. None during a
// capture.
nb::object mark_stream(int device, uintptr_t stream) {
  auto has_passed = cuda::mark_stream(device, reinterpret_cast<void*>(stream));
  if (!has_passed) return nb::none();
  return nb::cpp_function([has_passed = std::move(has_passed)] { return has_passed(); });
}

template <Entry kEntry>
nb::object bind_operator(std::string_view name) {
  return nb::cpp_function([op = &find_operator(name)](const nb::args& values) {
    return call_operator(op->latest(), {values}, kEntry);
  });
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
  module.def("direct", bind_operator<Entry::direct>);
  module.def("kernel", bind_operator<Entry::kernel>);
  module.def("reference", bind_operator<Entry::reference>);
  module.def("check", check_call);
  module.def("computed_size", computed_size);
  module.def("describe", describe_tensor, nb::arg().none());
  module.def("option", standard_option, nb::arg(), nb::arg(), nb::arg().none());
  module.def("schema", describe_operator);
  module.def("autocast_types", autocast_types);
  module.def("backends", list_backends);
  module.def("check_device_errors", [] { without_gil(check_device_errors); });
  module.def("mark_stream", mark_stream);
  module.def("version", version);
  module.def("num_threads", num_threads);
  module.def("set_num_threads", set_num_threads);
  module.def("isa", isa);
  module.def("set_max_isa", set_max_isa);
  module.def("available_isas", available_isas);
  module.def("streaming", streaming);
  module.def("set_streaming", set_streaming);
  bind_tables(module);
  bind_dispatcher(module);
  bind_kit(module);
  bind_graph(module);
}
