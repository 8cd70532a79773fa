#include "core/backward.h"

#include <algorithm>
#include <cstring>

#include "core/arguments.h"
#include "latentops/check.h"

namespace latentops {
namespace {

bool takes_a_gradient(const Argument& argument) {
  return argument.role == Role::output && std::ranges::any_of(argument.types, is_floating);
}

// An output that always has this input's type and shape. Its gradient can stand in for the input
// in the checks, so that the input need not be saved.
const Argument* twin_of(const Operator& op, int input) {
  const auto found = std::ranges::find_if(op.arguments, [&](const Argument& each) {
    const OutputRule& rule = each.rule;
    return takes_a_gradient(each) && rule.only_if < 0 && rule.dtype == DType::none &&
           rule.like == input && rule.axes.size() == 1 && !rule.axes[0].compute &&
           rule.axes[0].argument == input && rule.axes[0].axis == OutputRule::Axis::kAll;
  });
  return found == op.arguments.end() ? nullptr : &*found;
}

using Twins = std::vector<const Argument*>;

// The forward call that a backward one belongs to, as far as checks can tell.
Call forward_call(const Operator& op, const Twins& twins, const void* args) {
  const auto* const gradients = static_cast<const std::byte*>(args) + op.defaults.size();
  Call call(op);
  std::memcpy(call.bytes(), args, op.defaults.size());
  for (size_t i = 0; i < twins.size(); ++i) {
    if (twins[i] != nullptr)
      call.field<Tensor>(op.arguments[i]) = field_of<Tensor>(gradients, *twins[i]);
  }
  return call;
}

// The forward call's own checks, and then its outputs and their gradients against its shape rule.
void check(const Operator& op, const std::vector<Argument>& arguments, const Twins& twins,
           const void* args) {
  const Call call = forward_call(op, twins, args);
  const CheckedArguments checked(op, call.args());
  for (const Argument& argument : arguments) {
    const Argument& source = op.arguments[argument.source];
    if (source.role != Role::output || !is_wanted(op, args, source)) continue;
    const TensorSpec spec = checked.spec_of(source);
    check_type(argument.name, field_of<Tensor>(args, argument), spec.dtype);
    check_shape(argument.name, field_of<Tensor>(args, argument), spec.shape);
  }
}

class Derivation {
 public:
  explicit Derivation(const Operator& op)
      : op_(op), size_(op.defaults.size()), twins_(op.arguments.size()) {}

  Declaration run() {
    const bool is_alone = std::ranges::count_if(op_.arguments, takes_a_gradient) == 1 &&
                          std::ranges::count(op_.arguments, "grad", &Argument::name) == 0;
    for_each([&](const Argument& each, int i) {
      if (takes_a_gradient(each))
        add(i, is_alone ? "grad" : "grad_" + each.name, size_).is_gradient = true;
    });
    for_each([&](const Argument& each, int i) {
      if (each.role == Role::input && !each.is_saved) twins_[i] = twin_of(op_, i);
      if (!each.is_appended && (each.role == Role::input ? twins_[i] == nullptr : each.is_saved))
        add(i, each.name == "out" ? "result" : each.name, 0);
    });
    for_each([&](const Argument& each, int i) {
      if (!each.is_tensor() && !each.is_appended) add(i, each.name, 0);
    });
    const bool has_flags = std::ranges::count_if(op_.arguments, &Argument::is_differentiated) > 1;
    for_each([&](const Argument& each, int i) {
      if (each.is_differentiated && (has_flags || each.optional))
        arguments_.push_back({.name = "wants_" + each.name,
                              .role = Role::flag,
                              .offset = 2 * size_ + i,
                              .source = i});
    });
    for_each([&](const Argument& each, int i) {
      if (each.is_appended && twins_[i] == nullptr) add(i, each.name, 0);
    });
    for_each([&](const Argument& each, int i) {
      if (each.is_differentiated) add_result(each, i);
    });
    return finish();
  }

 private:
  template <class Visit>
  void for_each(Visit visit) const {
    for (int i = 0; i < std::ssize(op_.arguments); ++i) visit(op_.arguments[i], i);
  }

  int position_at(size_t offset) const {
    const auto found = std::ranges::find(arguments_, offset, &Argument::offset);
    return found == arguments_.end() ? -1 : static_cast<int>(found - arguments_.begin());
  }

  // The forward argument as one that is given, in the first struct or the second.
  Argument& add(int source, const std::string& name, size_t shift) {
    const Argument& forward = op_.arguments[source];
    arguments_.push_back({.name = name,
                          .role = forward.is_tensor() ? Role::input : forward.role,
                          .offset = forward.offset + shift,
                          .types = forward.types,
                          .optional = forward.optional || forward.rule.only_if >= 0,
                          .choices = forward.choices,
                          .numbered = forward.numbered,
                          .source = source});
    return arguments_.back();
  }

  void add_result(const Argument& input, int i) {
    const int like = position_at(twins_[i] != nullptr ? size_ + twins_[i]->offset : input.offset);
    arguments_.push_back(
        {.name = "grad_" + input.name,
         .role = Role::output,
         .offset = size_ + input.offset,
         .rule = {.like = like, .axes = {{like}}, .only_if = position_at(2 * size_ + i)},
         .source = i,
         .is_gradient = true});
  }

  Declaration finish() const {
    std::vector<std::byte> defaults(2 * size_ + op_.arguments.size(), std::byte{1});
    for (const size_t at : {size_t{0}, size_}) std::ranges::copy(op_.defaults, &defaults[at]);
    const std::function<void(const void*)> check_indices = [&op = op_,
                                                            twins = twins_](const void* args) {
      op.check_indices(forward_call(op, twins, args).args());
    };
    return {.name = op_.name + "_backward",
            .arguments = arguments_,
            .defaults = defaults,
            .check = [&op = op_, all = arguments_,
                      twins = twins_](const void* args) { check(op, all, twins, args); },
            .check_indices = op_.check_indices ? check_indices : nullptr,
            .forward = op_.backward,
            .tiles = op_.tiles,
            .fp64_by_reference = op_.fp64_by_reference,
            .description = text("The gradients of ", op_.name, "'s inputs.")};
  }

  const Operator& op_;
  size_t size_;
  Twins twins_;  // of the inputs that are not saved
  std::vector<Argument> arguments_;
};

}  // namespace

Declaration backward_of(const Operator& op) { return Derivation(op).run(); }

Call Operator::backward_call(const void* args, const void* grad) const {
  if (derivative == nullptr)
    throw Error(ErrorKind::value, text("[", name, "] has no backward pass"));
  Call call(*derivative);
  std::memcpy(call.bytes(), args, defaults.size());
  std::memcpy(call.bytes() + defaults.size(), grad, defaults.size());
  for (const Argument& each : derivative->arguments) {
    if (each.role == Role::output && each.rule.only_if >= 0)
      call.field<bool>(derivative->arguments[each.rule.only_if]) =
          static_cast<bool>(call.field<Tensor>(each));
  }
  return call;
}

}  // namespace latentops
