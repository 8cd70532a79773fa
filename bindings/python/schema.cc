#include "schema.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <string>
#include <utility>
#include <vector>

#include "kit.h"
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

// The fields of a latentops._schema.Axis.
nb::object describe(const OutputRule::Axis& axis) {
  const char* const basis = !axis.compute ? "" : axis.reads_only_widths ? "widths" : "shapes";
  nb::object axes = nb::cast(axis.axis);
  if (axis.axis >= OutputRule::Axis::kAll)
    axes = nb::cast(axis.axis == OutputRule::Axis::kAll ? "all" : "all but the last");
  return nb::make_tuple(axis.argument, axis.compute && !axis.adds ? nb::cast("none") : axes, basis);
}

nb::dict describe(const Argument& argument, Call& defaults) {
  constexpr std::array kRoles = {"input", "updated", "output", "real", "integer", "flag", "choice"};
  const nb::dict numbered;
  nb::list choices;
  for (const Choice& choice : argument.choices) {
    choices.append(lenient_text(choice.name));
    if (argument.numbered) numbered[nb::int_(choice.value)] = choice.name;
  }
  nb::list axes;
  for (const OutputRule::Axis& axis : argument.rule.axes) axes.append(describe(axis));
  nb::list types;
  for (const DType type : argument.types) types.append(name_of(type));
  const nb::dict fields;
  fields["name"] = argument.name;
  fields["role"] = kRoles.at(static_cast<size_t>(argument.role));
  fields["types"] = types;
  fields["optional"] = argument.optional;
  fields["default"] = get_option(defaults, argument);
  fields["choices"] = choices;
  fields["numbered"] = numbered;
  fields["like"] = argument.rule.like;
  fields["dtype"] = argument.rule.dtype == DType::none ? "" : name_of(argument.rule.dtype);
  fields["axes"] = axes;
  fields["only_if"] = argument.rule.only_if;
  fields["autocast"] = static_cast<int>(argument.autocast);
  fields["source"] = argument.source;
  fields["is_gradient"] = argument.is_gradient;
  fields["is_appended"] = argument.is_appended;
  return fields;
}

}  // namespace

nb::dict describe_operator(std::string_view name) {
  const Operator& op = find_operator(name);
  Call defaults(op);
  nb::list arguments;
  for (const Argument& argument : op.arguments) arguments.append(describe(argument, defaults));
  const nb::dict described;
  described["arguments"] = arguments;
  described["plugin"] = lenient_text(op.plugin);
  described["description"] = lenient_text(op.description);
  described["build"] = op.build;
  described["has_backward"] = op.derivative != nullptr;
  described["has_reference"] = op.forward.reference.run != nullptr;
  described["fp64_by_reference"] = op.fp64_by_reference;
  return described;
}

std::vector<std::string_view> autocast_types(std::string_view op,
                                             const std::vector<std::string>& given,
                                             const std::string& low) {
  ArgumentTypes types{};
  for (size_t i = 0; i < given.size(); ++i) types.at(i) = type_with_long_name(given[i]);
  const ArgumentTypes wanted = find_operator(op).autocast(types, type_with_long_name(low));
  std::vector<std::string_view> names(given.size());
  for (size_t i = 0; i < given.size(); ++i)
    names[i] = wanted[i] == types[i] ? "" : name_of(wanted[i]);
  return names;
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
  const auto& compute = call.op().argument(output).rule.axes.at(axis).compute;
  if (!compute) throw nb::value_error("that size is not computed");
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
