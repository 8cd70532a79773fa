#include "options.h"

#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "tensors.h"

namespace latentops::python {
namespace {

// The Python number in a NumPy scalar or a tensor without axes; nothing for anything else.
nb::object plain_scalar(nb::handle value) {
  if (!nb::getattr(value, "ndim", nb::none()).equal(nb::int_(0)) || !nb::hasattr(value, "item")) {
    return {};
  }
  nb::object item = value.attr("item")();
  return PyFloat_Check(item.ptr()) || PyLong_Check(item.ptr()) ? item : nb::object();
}

}  // namespace

void set_option(Call& call, const Argument& argument, nb::handle value) {
  PyObject* object = value.ptr();
  if (argument.optional && value.is_none()) return;
  if (PyFloat_Check(object)) {
    call.set_real(argument, PyFloat_AsDouble(object));
  } else if (std::string_view name; PyUnicode_Check(object) && nb::try_cast(value, name)) {
    call.set_text(argument, name);
  } else if (PyBool_Check(object)) {
    if (argument.role != Role::flag) call.refuse(ErrorKind::type, argument, "bool");
    call.set_integer(argument, object == Py_True ? 1 : 0);
  } else if (PyLong_Check(object)) {
    int overflow = 0;
    const int64_t number = PyLong_AsLongLongAndOverflow(object, &overflow);
    if (overflow != 0) call.refuse(ErrorKind::value, argument, "an integer beyond 64 bits");
    call.set_integer(argument, number);
  } else if (const nb::object plain = plain_scalar(value); plain.is_valid()) {
    set_option(call, argument, plain);
  } else {
    call.refuse(ErrorKind::type, argument, class_name(value));
  }
}

nb::object get_option(Call& call, const Argument& argument) {
  switch (argument.role) {
    case Role::real: {
      const double value = call.field<double>(argument);
      return argument.optional && std::isnan(value) ? nb::none() : nb::cast(value);
    }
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

}  // namespace latentops::python
