// An operator's schema, for the Python code that teaches frameworks about it.
#pragma once

#include <nanobind/nanobind.h>

#include <string_view>

namespace latentops::python {

// The fields of a latentops._schema.Argument for each argument.
nanobind::list describe_arguments(std::string_view op);

// Checks a call that has no data. `values` follows the schema, and holds a (dtype, shape) or None
// for each tensor.
void check_call(std::string_view op, const nanobind::list& values);

// The size that an output's rule computes for one axis, from the same values.
int64_t computed_size(std::string_view op, const nanobind::list& values, std::string_view output,
                      size_t axis);

// The type's name and the shape of a tensor, which need have no attributes but DLPack's. None if it
// is no tensor.
nanobind::object describe_tensor(nanobind::handle tensor);

// An option's value in its standard form, such as the name of a numbered choice.
nanobind::object standard_option(std::string_view op, std::string_view name,
                                 nanobind::handle value);

}  // namespace latentops::python
