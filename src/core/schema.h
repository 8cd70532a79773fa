// How an operator declares itself. src/ops/rms_norm/op.cc is the shortest example.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <initializer_list>
#include <span>
#include <stdexcept>
#include <string_view>
#include <type_traits>
#include <vector>

#include "latentops/registry.h"

namespace latentops {

inline constexpr std::array kFloatTypes = {DType::fp16, DType::bf16, DType::fp32};
inline constexpr std::array kIndexTypes = {DType::int32, DType::int64};
inline constexpr std::array kFp32Only = {DType::fp32};
inline constexpr std::array kResultTypes = {DType::fp16, DType::bf16, DType::fp32, DType::int32};

// The operators compiled into the library.
std::vector<const Operator*> builtin_operators();

// Builds an Operator from typed parts. Fields are named through `args`, which holds the defaults.
template <class Args>
class Schema {
  static_assert(std::is_trivially_copyable_v<Args> && sizeof(Args) <= kMaxArgsSize);

 public:
  const Args args{};

  Schema() {
    op_.name = Args::kName;
    const auto bytes = std::as_bytes(std::span(&args, 1));
    op_.defaults.assign(bytes.begin(), bytes.end());
  }

  void input(std::string_view name, const Tensor& field, std::span<const DType> types) {
    add(name, Role::input, &field).types = types;
  }
  void optional_input(std::string_view name, const Tensor& field, std::span<const DType> types) {
    input(name, field, types);
    op_.arguments.back().optional = true;
  }
  void updated(std::string_view name, const Tensor& field, std::span<const DType> types) {
    add(name, Role::updated, &field).types = types;
  }

  void optional_updated(std::string_view name, const Tensor& field, std::span<const DType> types) {
    updated(name, field, types);
    op_.arguments.back().optional = true;
  }

  // An output's size on one axis: that of an input's axis, or a computed one.
  using Axis = OutputRule::Axis;
  Axis axis(const Tensor& input, int number) const { return {position_of(&input), number}; }
  template <int64_t (*kSize)(const Args&)>
  static Axis computed() {
    return {.compute = [](const void* a) { return kSize(typed(a)); }};
  }

  // It has the type of `like`, and that shape too unless `axes` lists another.
  void output(std::string_view name, const Tensor& field, const Tensor& like,
              std::initializer_list<Axis> axes = {}, const bool* only_if = nullptr) {
    add_output(name, field, {.like = position_of(&like), .axes = axes}, only_if);
  }
  void output(std::string_view name, const Tensor& field, DType type,
              std::initializer_list<Axis> axes, const bool* only_if = nullptr) {
    add_output(name, field, {.dtype = type, .axes = axes}, only_if);
  }
  // Its type is the value of an option.
  void output(std::string_view name, const Tensor& field, const DType* option,
              std::initializer_list<Axis> axes) {
    add_output(name, field, {.like = position_of(option), .axes = axes}, nullptr);
  }

  // One whose default is NaN has no value until it is given one.
  void option(std::string_view name, const double& field) {
    add(name, Role::real, &field).optional = std::isnan(field);
  }
  void option(std::string_view name, const int64_t& field) { add(name, Role::integer, &field); }
  void option(std::string_view name, const bool& field) { add(name, Role::flag, &field); }
  template <class Enum>
  void option(std::string_view name, const Enum& field, std::span<const Choice> choices) {
    static_assert(std::is_same_v<std::underlying_type_t<Enum>, int32_t>);
    add(name, Role::choice, &field).choices = choices;
  }
  template <class Enum>
  void numbered_option(std::string_view name, const Enum& field, std::span<const Choice> choices) {
    option(name, field, choices);
    op_.arguments.back().numbered = true;
  }

  template <void (*kCheck)(const Args&)>
  void check() {
    op_.check = [](const void* a) { kCheck(typed(a)); };
  }
  template <void (*kCheck)(const Args&)>
  void check_indices() {
    op_.check_indices = [](const void* a) { kCheck(typed(a)); };
  }
  template <void (*kRun)(const Args&)>
  void reference() {
    op_.reference = {[](const void* a, const Context&, Device) { kRun(typed(a)); },
                     [](const void*, int) { return size_t{0}; }};
  }
  template <void (*kRun)(const Args&, const Context&), size_t (*kWorkspace)(const Args&, int)>
  void kernel(DeviceType device) {
    kernel(device, {[](const void* a, const Context& context, Device) { kRun(typed(a), context); },
                    [](const void* a, int threads) { return kWorkspace(typed(a), threads); }});
  }
  void kernel(DeviceType device, Kernel untyped) { op_.backends.push_back({device, untyped}); }

  // Never freed, so that a call on another thread outlives the destructors run at exit.
  const Operator& finish() {
    const auto outputs = std::ranges::count(op_.arguments, Role::output, &Argument::role);
    const bool outputs_are_last = std::ranges::is_partitioned(
        op_.arguments, [](const Argument& each) { return each.role != Role::output; });
    if (op_.arguments.size() > kMaxArguments || outputs > kMaxOutputs || !outputs_are_last) {
      throw std::logic_error("[latentops] a schema has too many arguments, or one after an output");
    }
    return *new Operator(std::move(op_));
  }

 private:
  static const Args& typed(const void* a) { return *static_cast<const Args*>(a); }

  size_t offset_of(const void* field) const {
    return static_cast<const std::byte*>(field) - reinterpret_cast<const std::byte*>(&args);
  }

  int position_of(const void* field) const {
    const auto found = std::ranges::find(op_.arguments, offset_of(field), &Argument::offset);
    return static_cast<int>(found - op_.arguments.begin());
  }

  Argument& add(std::string_view name, Role role, const void* field) {
    op_.arguments.push_back({.name = name, .role = role, .offset = offset_of(field)});
    return op_.arguments.back();
  }

  void add_output(std::string_view name, const Tensor& field, OutputRule rule,
                  const bool* only_if) {
    if (only_if != nullptr) rule.only_if = position_of(only_if);
    Argument& added = add(name, Role::output, &field);
    added.types = op_.arguments.at(rule.like).types;
    if (rule.dtype != DType::none || added.types.empty()) added.types = kResultTypes;
    added.rule = std::move(rule);
  }

  Operator op_;
};

}  // namespace latentops
