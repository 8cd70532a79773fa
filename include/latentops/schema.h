// How an operator declares itself, in the library or in a plug-in. See docs/plugins.md.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <functional>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "latentops/declaration.h"
#include "latentops/schema_detail.h"

namespace latentops {

inline constexpr std::array kFloatTypes = {DType::fp16, DType::bf16, DType::fp32};
inline constexpr std::array kDifferentiableTypes = {DType::fp16, DType::bf16, DType::fp32,
                                                    DType::fp64};
inline constexpr std::array kIndexTypes = {DType::int32, DType::int64};
inline constexpr std::array kFp32Only = {DType::fp32};

// The cost of so many operations for each of a tensor's values.
inline Cost for_each_value(const Tensor& tensor, double operations) {
  return {.operations = operations * static_cast<double>(tensor.elements())};
}

// The types that a tensor may have: a list in braces, or an array.
struct TypeList {
  TypeList(std::initializer_list<DType> list) : types(list) {}
  template <class Array>
  TypeList(const Array& list) : types(list.begin(), list.end()) {}

  std::vector<DType> types;
};

// Builds a Declaration from typed parts. Fields are named through `args`, which holds the defaults.
// The first argument is a tensor that is always given, and the outputs come last.
template <class Args>
class Schema {
  static_assert(std::is_trivially_copyable_v<Args> && sizeof(Args) <= kMaxArgsSize &&
                alignof(Args) <= alignof(std::max_align_t));

  using KernelFunction = detail::ArgsFunction<Args, void, const Context&>;
  using Bytes = detail::ArgsFunction<Args, size_t, const Context&>;

 public:
  using Forward = std::function<void(const Args& args, const Context& context)>;
  // Each tensor in `grad` is the gradient of the same in `args`: an output's is given, and an
  // input's is to be filled, unless it is absent.
  using Backward = std::function<void(const Args& args, const Args& grad, const Context& context)>;
  // It may read shapes, types and options of what its kernel reads, but no data.
  using Workspace = std::function<size_t(const Args& args, const Context& context)>;
  using Axis = OutputRule::Axis;

  const Args args{};

  Schema() {
    op_.name = Args::kName;
    const auto bytes = std::as_bytes(std::span(&args, 1));
    op_.defaults.assign(bytes.begin(), bytes.end());
  }

  // What it computes. Python's help() shows it, above the arguments' types and defaults.
  void describe(std::string text) { op_.description = std::move(text); }

  void input(std::string_view name, const Tensor& field, const TypeList& list) {
    add(name, Role::input, &field).types = list.types;
  }
  void optional_input(std::string_view name, const Tensor& field, const TypeList& list) {
    input(name, field, list);
    op_.arguments.back().optional = true;
  }
  void updated(std::string_view name, const Tensor& field, const TypeList& list) {
    add(name, Role::updated, &field).types = list.types;
  }
  void optional_updated(std::string_view name, const Tensor& field, const TypeList& list) {
    updated(name, field, list);
    op_.arguments.back().optional = true;
  }

  // One whose default is NaN has no value until it is given one.
  void option(std::string_view name, const double& field) {
    add(name, Role::real, &field).optional = std::isnan(field);
  }
  void option(std::string_view name, const int64_t& field) { add(name, Role::integer, &field); }
  void option(std::string_view name, const bool& field) { add(name, Role::flag, &field); }
  // A field of any other type would be converted, and the copy declared in its place.
  template <class Other>
  void option(std::string_view name, const Other& field) = delete;
  template <class Enum>
  void option(std::string_view name, const Enum& field, std::span<const Choice> choices) {
    static_assert(std::is_same_v<std::underlying_type_t<Enum>, int32_t>);
    add(name, Role::choice, &field).choices.assign(choices.begin(), choices.end());
  }
  template <class Enum>
  void numbered_option(std::string_view name, const Enum& field, std::span<const Choice> choices) {
    option(name, field, choices);
    op_.arguments.back().numbered = true;
  }

  // For a built-in: the inputs and options declared from here on are newer than its release. Code
  // written before them must keep working; see Argument::is_appended.
  void start_appending() { is_appending_ = true; }

  // The parts of an output's shape.
  Axis axis(const Tensor& input, int number) const { return {position_of(&input), number}; }
  // Its size plus a number, which may depend only on options.
  Axis axis(const Tensor& input, int number,
            const detail::ArgsFunction<Args, int64_t>& plus) const {
    return {position_of(&input), number, plus.untyped, true, true};
  }
  Axis all_axes(const Tensor& input) const { return axis(input, Axis::kAll); }
  Axis all_but_last_axis(const Tensor& input) const { return axis(input, Axis::kAllButLast); }
  // A size that is always the same, such as 1 for the last axis of a value for each row.
  static Axis fixed(int64_t size) {
    return computed_from_widths([size](const Args& /*args*/) { return size; });
  }
  static Axis computed(const detail::ArgsFunction<Args, int64_t>& size) {
    return {.compute = size.untyped};
  }
  static Axis computed_from_widths(const detail::ArgsFunction<Args, int64_t>& size) {
    return {.compute = size.untyped, .reads_only_widths = true};
  }

  // It has the type and the shape of `like`.
  void output(std::string_view name, const Tensor& field, const Tensor& like) {
    output(name, field, like, {all_axes(like)});
  }
  void output(std::string_view name, const Tensor& field, const Tensor& like,
              std::initializer_list<Axis> axes, const bool* only_if = nullptr) {
    add_output(name, field, {.like = position_of(&like), .axes = axes}, only_if);
  }
  void output(std::string_view name, const Tensor& field, DType type,
              std::initializer_list<Axis> axes, const bool* only_if = nullptr) {
    add_output(name, field, {.dtype = type, .axes = axes}, only_if);
  }
  // Its type is the value of a choice.
  void output(std::string_view name, const Tensor& field, const DType* choice,
              std::initializer_list<Axis> axes) {
    add_output(name, field, {.like = position_of(choice), .axes = axes}, nullptr);
  }

  void check(const detail::ArgsFunction<Args, void>& function) { op_.check = function.untyped; }
  void check_indices(const detail::ArgsFunction<Args, void>& function) {
    op_.check_indices = function.untyped;
  }
  // For a built-in's table that is too large to copy at each call; see Declaration::check_indices.
  void bounds_in_kernel(const Tensor& index) { declared(index).is_bounded_by_kernel = true; }
  // For a built-in's input that its kernels read only as bytes or whole vectors.
  void reads_at_any_address(const Tensor& input) { declared(input).may_be_misaligned = true; }
  template <class... Tensors>
  void autocast(Autocast rule, const Tensors&... fields) {
    ((declared(fields).autocast = rule), ...);
  }
  // Kernels find the first in context.tiles[0], and so on.
  void tile(Tile size) { op_.tiles.push_back(std::move(size)); }

  void kernel(DeviceType device, const KernelFunction& run, const Bytes& bytes = {}) {
    op_.forward.backends.push_back({device, {run.untyped, bytes.untyped}});
  }
  // The plain definition, on the CPU.
  void reference(const detail::ArgsFunction<Args, void>& run) {
    op_.forward.reference = detail::without_context(run.untyped);
  }
  void fp64_by_reference() { op_.fp64_by_reference = true; }
  void cost(const detail::ArgsFunction<Args, Cost>& function) {
    op_.forward.cost = function.untyped;
  }

  // Steps that the graph optimiser may replace with this operator, as in
  // "n = layer_norm(x, weight, bias, epsilon); out = gelu(n, approximate)". See docs/graph.md.
  void fuses(std::string pattern) { op_.patterns.push_back(std::move(pattern)); }

  // Where the host is faster. The rule returns a reason for the graph optimiser to leave those
  // steps alone, or "". It sees the types and shapes of the inputs, and the options, but no data.
  void declines(const detail::ArgsFunction<Args, std::string, const Site&>& rule) {
    op_.declines = rule.untyped;
  }

  // These make a second operator, <name>_backward.
  template <class... Tensors>
  void differentiates(const Tensors&... inputs) {
    ((declared(inputs).is_differentiated = true), ...);
  }
  // What the backward kernels read. If this is not called, that is every input.
  template <class... Tensors>
  void saves(const Tensors&... fields) {
    ((declared(fields).is_saved = true), ...);
    saves_inputs_ = false;
  }
  void backward_kernel(DeviceType device, const Backward& run, const Bytes& bytes = {}) {
    op_.backward.backends.push_back({device, backward_kernel_of(run, bytes)});
  }
  void backward_reference(const std::function<void(const Args& args, const Args& grad)>& run) {
    op_.backward.reference = backward_kernel_of(
        [run](const Args& given, const Args& grad, const Context&) { run(given, grad); }, {});
  }
  void backward_cost(const detail::ArgsFunction<Args, Cost>& function) {
    op_.backward.cost = function.untyped;
  }

  Declaration finish() {
    for (Argument& each : op_.arguments) each.is_saved |= saves_inputs_ && each.role == Role::input;
    return std::move(op_);
  }

 private:
  template <class Run>
  static Kernel backward_kernel_of(const Run& run, const Bytes& bytes) {
    const KernelFunction both = [run](const Args& given, const Context& context) {
      run(given, (&given)[1], context);
    };
    return {both.untyped, bytes.untyped};
  }

  size_t offset_of(const void* field) const {
    return reinterpret_cast<uintptr_t>(field) - reinterpret_cast<uintptr_t>(&args);
  }

  int position_of(const void* field) const {
    const auto found = std::ranges::find(op_.arguments, offset_of(field), &Argument::offset);
    if (found == op_.arguments.end())
      refuse(ErrorKind::value, op_.name, "each argument to be declared before its use",
             "another field");
    return static_cast<int>(found - op_.arguments.begin());
  }

  Argument& declared(const Tensor& field) { return op_.arguments[position_of(&field)]; }

  Argument& add(std::string_view name, Role role, const void* field) {
    Argument& added = detail::add_argument(op_, name, role, offset_of(field));
    added.is_appended = is_appending_ && role != Role::output;
    return added;
  }

  void add_output(std::string_view name, const Tensor& field, OutputRule rule,
                  const bool* only_if) {
    if (only_if != nullptr) rule.only_if = position_of(only_if);
    add(name, Role::output, &field).rule = std::move(rule);
  }

  Declaration op_;
  bool saves_inputs_ = true;
  bool is_appending_ = false;
};

}  // namespace latentops
