// An operator's schema, for the Python code that teaches frameworks about it.
#pragma once

#include <nanobind/nanobind.h>

#include <string>
#include <string_view>
#include <vector>

namespace latentops::python {

// What latentops._schema.Schema is made of.
nanobind::dict describe_operator(std::string_view name);

// For each argument's type, by NumPy's name: ours for the type that autocast gives it, or "" to
// keep it.
std::vector<std::string_view> autocast_types(std::string_view op,
                                             const std::vector<std::string>& given,
                                             const std::string& low);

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
