// The parts of Schema that are kept out of its template, so that schemas compile quickly.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "latentops/declaration.h"

namespace latentops::detail {

// The part of an ArgsFunction whose type all operators share.
template <class Result, class... Rest>
struct HeldFunction {
  Result operator()(const void* args, Rest... rest) const {
    return call(held.get(), args, rest...);
  }

  std::shared_ptr<void> held;
  Result (*call)(void* held, const void* args, Rest... rest);
};

// Any function of an argument struct, which a Declaration holds as a function of `const void*`.
// A std::function for each struct and signature would do, but takes far longer to compile.
template <class Args, class Result, class... Rest>
class ArgsFunction {
 public:
  ArgsFunction() = default;
  ArgsFunction(std::nullptr_t) {}
  // This one can pick among overloads.
  ArgsFunction(Result (*function)(const Args&, Rest...)) { hold(function); }
  template <class Function>
  ArgsFunction(Function function) {
    hold(std::move(function));
  }

  std::function<Result(const void*, Rest...)> untyped{};

 private:
  template <class Function>
  void hold(Function function) {
    if constexpr (std::is_assignable_v<Function&, std::nullptr_t>) {
      if (function == nullptr) return;
    }
    untyped = HeldFunction<Result, Rest...>{
        {static_cast<void*>(new Function(std::move(function))),
         +[](void* held) { delete static_cast<Function*>(held); }},
        [](void* held, const void* args, Rest... rest) {
          return static_cast<Result>(
              std::invoke(*static_cast<Function*>(held), *static_cast<const Args*>(args), rest...));
        }};
  }
};

inline Kernel without_context(const std::function<void(const void*)>& run) {
  return {[run](const void* args, const Context&) { run(args); }};
}

[[gnu::noinline]] inline Argument& add_argument(Declaration& op, std::string_view name, Role role,
                                                size_t offset) {
  op.arguments.push_back({.name = std::string(name), .role = role, .offset = offset});
  return op.arguments.back();
}

}  // namespace latentops::detail
