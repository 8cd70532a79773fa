// How an operator declares itself. src/ops/rms_norm/op.cc is the shortest example.
#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <string_view>
#include <type_traits>
#include <vector>

#include "latentops/registry.h"

namespace latentops {

inline constexpr std::array kFloatTypes = {DType::fp16, DType::bf16, DType::fp32};
inline constexpr std::array kIndexTypes = {DType::int32, DType::int64};
inline constexpr std::array kFp32Only = {DType::fp32};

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
  void output(std::string_view name, const Tensor& field, std::span<const DType> types,
              std::string_view only_if = {}) {
    add(name, Role::output, &field).types = types;
    op_.arguments.back().only_if = only_if;
  }

  void option(std::string_view name, const double& field) { add(name, Role::real, &field); }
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

  template <void (*kCheck)(const Args&, OutputSpecs&)>
  void check() {
    op_.check = [](const void* a, OutputSpecs& outputs) { kCheck(typed(a), outputs); };
  }
  template <void (*kCheck)(const Args&)>
  void check_indices() {
    op_.check_indices = [](const void* a) { kCheck(typed(a)); };
  }
  template <void (*kRun)(const Args&)>
  void reference() {
    op_.reference = {[](const void* a, const Context&) { kRun(typed(a)); },
                     [](const void*, int) { return size_t{0}; }};
  }
  template <void (*kRun)(const Args&, const Context&), size_t (*kWorkspace)(const Args&, int)>
  void kernel(DeviceType device) {
    op_.backends.push_back(
        {device,
         {[](const void* a, const Context& context) { kRun(typed(a), context); },
          [](const void* a, int threads) { return kWorkspace(typed(a), threads); }}});
  }

  // Never freed, so that a call on another thread outlives the destructors run at exit.
  const Operator& finish() { return *new Operator(std::move(op_)); }

 private:
  static const Args& typed(const void* a) { return *static_cast<const Args*>(a); }

  Argument& add(std::string_view name, Role role, const void* field) {
    const auto offset =
        static_cast<const std::byte*>(field) - reinterpret_cast<const std::byte*>(&args);
    op_.arguments.push_back({.name = name, .role = role, .offset = static_cast<size_t>(offset)});
    return op_.arguments.back();
  }

  Operator op_;
};

}  // namespace latentops
