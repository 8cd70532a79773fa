#include "schema.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <string>
#include <utility>
#include <vector>

#include "latentops/registry.h"
#include "options.h"
#include "tensors.h"

namespace latentops::python {
namespace {

Call described_call(std::string_view op, const nb::list& values) {
  Call call(find_operator(op));
  for (size_t i = 0; i < values.size(); ++i) {
    const Argument& argument = call.op().arguments.at(i);
    const nb::object value = values[i];
    if (!argument.is_tensor()) {
      set_option(call, argument, value);
    } else if (!value.is_none()) {
      const auto [dtype, shape] = nb::cast<std::pair<std::string, std::vector<int64_t>>>(value);
      try {
        call.set_tensor(argument, view_without_data(dtype, shape));
      } catch (const Unusable& why) {
        why.raise(call, argument);
      }
    }
  }
  return call;
}

}  // namespace

nb::list describe_arguments(std::string_view op) {
  constexpr std::array kRoles = {"input", "updated", "output", "real", "integer", "flag", "choice"};
  Call defaults(find_operator(op));
  nb::list described;
  for (const Argument& argument : defaults.op().arguments) {
    const nb::dict numbered;
    for (const Choice& choice : argument.choices) {
      if (argument.numbered) numbered[nb::int_(choice.value)] = choice.name;
    }
    nb::list axes;
    for (const auto [source, axis, compute] : argument.rule.axes) {
      axes.append(compute != nullptr ? nb::none() : nb::object(nb::make_tuple(source, axis)));
    }
    const nb::dict fields;
    fields["name"] = argument.name;
    fields["role"] = kRoles.at(static_cast<size_t>(argument.role));
    fields["optional"] = argument.optional;
    fields["default"] = get_option(defaults, argument);
    fields["numbered"] = numbered;
    fields["like"] = argument.rule.like;
    fields["dtype"] = argument.rule.dtype == DType::none ? "" : name_of(argument.rule.dtype);
    fields["axes"] = axes;
    fields["only_if"] = argument.rule.only_if;
    described.append(fields);
  }
  return described;
}

void check_call(std::string_view op, const nb::list& values) {
  const Call call = described_call(op, values);
  const auto& arguments = call.op().arguments;
  for (size_t i = 0; i < values.size(); ++i) {
    if (arguments[i].role == Role::output && !values[i].is_none())
      return call.op().check_outputs(call.args());
  }
  call.op().output_specs(call.args());
}

int64_t computed_size(std::string_view op, const nb::list& values, std::string_view output,
                      size_t axis) {
  const Call call = described_call(op, values);
  const auto compute = call.op().argument(output).rule.axes.at(axis).compute;
  if (compute == nullptr) throw nb::value_error("that size is not computed");
  return compute(call.args());
}

nb::object describe_tensor(nb::handle tensor) {
  Tensor view;
  try {
    view_tensor(tensor, tensor, view);
  } catch (const Unusable&) {
    return nb::none();
  }
  return nb::make_tuple(name_of(view.dtype), std::vector(view.shape.begin(), view.shape.end()));
}

nb::object standard_option(std::string_view op, std::string_view name, nb::handle value) {
  Call call(find_operator(op));
  const Argument& argument = call.op().argument(name);
  set_option(call, argument, value);
  return get_option(call, argument);
}

}  // namespace latentops::python
