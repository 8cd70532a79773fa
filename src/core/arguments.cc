#include "core/arguments.h"

#include <algorithm>
#include <cstring>
#include <functional>

#include "core/same_view.h"
#include "latentops/check.h"

namespace latentops {
namespace {

void check_choice(const void* args, const Argument& argument) {
  int32_t value = 0;  // The field is an enum, which may not be read as an integer.
  std::memcpy(&value, &field_of<std::byte>(args, argument), sizeof value);
  if (std::ranges::find(argument.choices, value, &Choice::value) != argument.choices.end()) return;
  refuse(ErrorKind::value, argument.name, expectation(argument), text(value));
}

std::string layout_of(const Tensor& tensor) {
  return text("shape ", tensor.shape, " with strides ", tensor.strides);
}

void check_address(const Argument& argument, const Tensor& tensor) {
  const std::string& name = argument.name;
  const auto address = reinterpret_cast<uintptr_t>(tensor.data);
  const int64_t element = argument.may_be_misaligned ? 1 : size_of(tensor.dtype);
  if (address == 0) refuse(ErrorKind::value, name, "a tensor with data", "a null pointer");
  if ((address & (element - 1)) != 0) {
    refuse(ErrorKind::value, name, text("an address that is a multiple of ", element),
           text("one with remainder ", address % element));
  }
}

}  // namespace

std::string expectation(const Argument& argument) {
  switch (argument.role) {
    case Role::real: return "a number";
    case Role::integer: return "an integer";
    case Role::flag: return "true or false";
    case Role::choice:
      return one_of(argument.choices, [&](const Choice& choice) {
        return in_quotes(choice.name) + (argument.numbered ? text(" (", choice.value, ")") : "");
      });
    default: return "a tensor of " + one_of(argument.types, std::identity{});
  }
}

CheckedArguments::CheckedArguments(const Operator& op, const void* args) : op_(op), args_(args) {
  for (const Argument& argument : op.arguments) {
    if (argument.role == Role::choice) check_choice(args, argument);
    if (argument.role != Role::input && argument.role != Role::updated) continue;
    if (!argument.optional || field_of<Tensor>(args, argument)) add_tensor(argument);
  }
  if (op.check) op.check(args);
}

TensorSpec CheckedArguments::spec_of(const Argument& output) const {
  const auto tensor = [&](int position) -> const Tensor& {
    return field_of<Tensor>(args_, op_.arguments[position]);
  };
  const OutputRule& rule = output.rule;
  const Argument& like = op_.arguments[rule.like];
  const DType type = rule.dtype != DType::none ? rule.dtype
                     : like.is_tensor()        ? tensor(rule.like).dtype
                                               : field_of<DType>(args_, like);
  std::array<int64_t, kMaxRank> sizes{};
  size_t rank = 0;
  const auto add = [&](int64_t size) {
    require(rank < kMaxRank, output.name, "at most 8 axes", "more");
    require(size >= 0, output.name, "sizes that are not negative", size);
    sizes[rank++] = size;
  };
  using Axis = OutputRule::Axis;
  for (const Axis& each : rule.axes) {
    if (each.compute && !each.adds) {
      add(each.compute(args_));
      continue;
    }
    const Dims& shape = tensor(each.argument).shape;
    const int needed = each.axis == Axis::kAll          ? 0
                       : each.axis == Axis::kAllButLast ? 1
                                                        : std::max(each.axis + 1, -each.axis);
    if (shape.rank() < needed)
      refuse(ErrorKind::value, op_.arguments[each.argument].name,
             text("a rank of at least ", needed), text("shape ", shape));
    if (each.axis < Axis::kAll) add(shape[each.axis] + (each.adds ? each.compute(args_) : 0));
    for (int axis = 0; each.axis >= Axis::kAll && axis < shape.rank() - needed; ++axis)
      add(shape[axis]);
  }
  return {type, Dims(std::span(sizes).first(rank))};
}

OutputSpecs CheckedArguments::outputs() const {
  OutputSpecs specs;
  size_t position = 0;
  for (const Argument& argument : op_.arguments) {
    if (argument.role != Role::output) continue;
    if (is_wanted(op_, args_, argument)) specs.at(position) = spec_of(argument);
    ++position;
  }
  return specs;
}

void CheckedArguments::add_tensor(const Argument& argument) {
  const auto& tensor = field_of<Tensor>(args_, argument);
  if (std::ranges::find(argument.types, tensor.dtype) == argument.types.end()) {
    refuse(ErrorKind::type, argument.name, expectation(argument), text(tensor.dtype));
  }
  if (count_ > 0 && tensor.device != tensors_[0].tensor->device) {
    refuse(ErrorKind::type, argument.name,
           text("device ", tensors_[0].tensor->device, ", as ", tensors_[0].argument->name),
           text(tensor.device));
  }
  if (tensor.strides.rank() != tensor.rank()) {
    refuse(ErrorKind::value, argument.name, "one stride for each axis", layout_of(tensor));
  }
  const auto extent = extent_of(tensor);
  if (!extent) {
    refuse(ErrorKind::value, argument.name,
           "sizes that are not negative, and at most 2^56 elements and bytes", layout_of(tensor));
  }
  tensors_.at(count_++) = {.argument = &argument, .tensor = &tensor, .extent = *extent};
}

void CheckedArguments::check_outputs() {
  for (const Argument& argument : op_.arguments) {
    if (argument.role != Role::output) continue;
    const auto& tensor = field_of<Tensor>(args_, argument);
    if (is_wanted(op_, args_, argument)) {
      if (!tensor) refuse(ErrorKind::value, argument.name, "a tensor to fill", "none");
      const TensorSpec spec = spec_of(argument);
      check_type(argument.name, tensor, spec.dtype);
      check_shape(argument.name, tensor, spec.shape);
      add_tensor(argument);
    } else if (tensor) {
      const std::string_view flag = op_.arguments[argument.rule.only_if].name;
      refuse(ErrorKind::value, argument.name, text("no output unless ", flag, " is set"),
             "a tensor");
    }
  }
}

void CheckedArguments::check_memory() const {
  for (const Present& present : std::span(tensors_).first(count_)) {
    if (present.extent.empty()) continue;
    check_address(*present.argument, *present.tensor);
    if (present.argument->is_written()) check_written(present);
  }
}

void CheckedArguments::check_written(const Present& written) const {
  const Tensor& tensor = *written.tensor;
  const auto refuse_it = [&](std::string_view expected, std::string_view got) {
    refuse(ErrorKind::value, written.argument->name, expected, got);
  };
  constexpr std::string_view kUndecided = "strides too irregular to show that";

  if (tensor.read_only) refuse_it("a writable tensor", "a read-only one");
  if (tensor.rank() > 0 && tensor.shape[-1] > 1 && tensor.strides[-1] != 1) {
    refuse_it("a dense last axis, as it is written in place", layout_of(tensor));
  }
  if (const Overlap found = self_overlap(tensor); found != Overlap::no) {
    refuse_it("elements that do not overlap each other",
              found == Overlap::yes ? layout_of(tensor) : kUndecided);
  }
  for (const Present& other : std::span(tensors_).first(count_)) {
    const bool checked_already = other.argument->is_written() && &other >= &written;
    if (checked_already || !written.extent.meets(other.extent)) continue;
    const bool may_alias = other.argument - op_.arguments.data() == written.argument->may_alias;
    if (may_alias && is_same_view(tensor, *other.tensor)) continue;
    if (const Overlap found = overlap(tensor, *other.tensor); found != Overlap::no) {
      refuse_it(text("no byte shared with ", other.argument->name),
                found == Overlap::yes ? "an overlap" : kUndecided);
    }
  }
}

void CheckedArguments::check_workspace(std::span<std::byte> workspace, size_t needed) const {
  if (workspace.size() < needed) {
    refuse(ErrorKind::value, "workspace", text("at least ", needed, " bytes"),
           text(workspace.size()));
  }
  const Tensor used(workspace.data(), DType::int8, {static_cast<int64_t>(needed)});
  for (const Present& other : std::span(tensors_).first(count_)) {
    if (overlap(used, *other.tensor) == Overlap::no) continue;
    refuse(ErrorKind::value, "workspace", text("no byte shared with ", other.argument->name),
           "an overlap");
  }
}

const Kernel& CheckedArguments::kernel(bool reference) const {
  const Present& first = tensors_[0];
  const bool is_fp64 = op_.fp64_by_reference && first.tensor->dtype == DType::fp64;
  if ((reference || is_fp64) && on_cpu()) {
    require(op_.forward.reference.run != nullptr, "reference", "false, as the operator has none",
            "true");
    return op_.forward.reference;
  }
  if (is_fp64)
    refuse(ErrorKind::type, first.argument->name, "device cpu, as it is fp64", text(device()));
  for (const Pass::Backend& backend : op_.forward.backends) {
    if (!reference && backend.device == device().type) return backend.kernel;
  }
  const auto name = [](const Pass::Backend& backend) { return name_of(backend.device); };
  const std::string lacks =
      reference ? "the reference runs only there"
                : text("this build has no ", name_of(device().type), " kernel for it");
  refuse(ErrorKind::type, first.argument->name,
         text("device ", reference ? "cpu" : one_of(op_.forward.backends, name), ", as ", lacks),
         text(device()));
}

}  // namespace latentops
