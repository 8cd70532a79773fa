// The entry points of MindSpore's ops.Custom(func_type="aot").
//
// MindSpore passes only tensors. The first is a recipe, int8 text such as "epsilon=1e-05 x gamma":
// a word with "=" sets an option, and a bare word names the next tensor. Then come the caches,
// declared as read; the caches again, declared as written; the required inputs; the optional ones;
// the outputs; and an unused result, since a node must have one.
//
// For a written view MindSpore reports an error, yet runs the node on the start of the view's base.
// A view that is read is copied, so a cache's two addresses differ, and nothing is written.
#include <algorithm>
#include <array>
#include <charconv>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "latentops/registry.h"

namespace latentops {
namespace {

DType type_named(std::string_view name) {
  if (const DType type = type_with_long_name(name); type != DType::none) return type;
  throw std::invalid_argument("[latentops] MindSpore passed a tensor of " + std::string(name));
}

// Removes and returns the text before the first `separator`.
std::string_view take_until(std::string_view& text, char separator) {
  const std::string_view taken = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(text.size(), taken.size() + 1));
  return taken;
}

template <class Number>
Number parse(const Call& call, const Argument& argument, std::string_view text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc{} || end != text.end()) call.refuse(ErrorKind::value, argument, text);
  return number;
}

void set_option(Call& call, const Argument& argument, std::string_view text) {
  if (argument.role == Role::choice) {
    call.set_text(argument, text);
  } else if (argument.role == Role::real) {
    call.set_real(argument, parse<double>(call, argument, text));
  } else {
    call.set_integer(argument, parse<int64_t>(call, argument, text));
  }
}

void run(const Operator& op, int count, void** data, const int* ranks, int64_t** shapes,
         const char** types) {
  std::string_view recipe(static_cast<const char*>(data[0]), shapes[0][0]);
  Call call(op);
  for (int next = 1; !recipe.empty();) {
    std::string_view word = take_until(recipe, ' ');
    const Argument& argument = op.argument(take_until(word, '='));
    if (!argument.is_tensor()) {
      set_option(call, argument, word);
      continue;
    }
    if (next == count) call.refuse(ErrorKind::value, argument, "none");
    const Tensor& as_read = call.field<Tensor>(argument);
    if (as_read && as_read.data != data[next]) {
      throw std::invalid_argument("[" + std::string(op.name) + "] " + std::string(argument.name) +
                                  ": expected a whole tensor in compiled code, got a view");
    }
    const Dims shape(std::span(shapes[next], ranks[next]));
    call.set_tensor(argument, Tensor(data[next], type_named(types[next]), shape));
    ++next;
  }
  op.run(call.args(), {});
}

using Shapes = std::vector<std::vector<int64_t>>;

// For dynamic shapes. It sees no recipe and checks nothing: run() refuses a bad call.
Shapes result_shapes(const Operator& op, const int* ranks, int64_t** shapes) {
  Shapes given(op.arguments.size());
  int next = 1;
  for (const Role role : {Role::updated, Role::updated, Role::input}) {
    for (size_t i = 0; i < given.size(); ++i) {
      if (op.arguments[i].role != role || op.arguments[i].optional) continue;
      given[i].assign(shapes[next], shapes[next] + ranks[next]);
      ++next;
    }
  }
  Shapes results;
  for (const Argument& output : op.arguments) {
    if (output.role != Role::output) continue;
    std::vector<int64_t> shape;
    for (const OutputRule::Axis& each : output.rule.axes) {
      const auto& sizes = given[each.argument];
      if (each.axis == OutputRule::Axis::kAll) {
        shape.insert(shape.end(), sizes.begin(), sizes.end());
      } else {
        shape.push_back(each.axis < std::ssize(sizes) ? sizes[each.axis] : 1);
      }
    }
    results.push_back(shape);
  }
  results.push_back({1});
  return results;
}

}  // namespace
}  // namespace latentops

// MindSpore finds a function by its C name, and yet expects a std::vector from it.
#if defined(__clang__)
#pragma clang diagnostic ignored "-Wreturn-type-c-linkage"
#endif

// A status would reach the user as a bare number, but MindSpore reports an exception's message.
#define LATENTOPS_MINDSPORE_ENTRY(op)                                                              \
  extern "C" LATENTOPS_API int latentops_##op(                                                     \
      int count, void** data, int* ranks, int64_t** shapes, const char** types, void*, void*) {    \
    latentops::run(latentops::find_operator(#op), count, data, ranks, shapes, types);              \
    return 0;                                                                                      \
  }                                                                                                \
  extern "C" LATENTOPS_API latentops::Shapes latentops_##op##InferShape(int* ranks,                \
                                                                        int64_t** shapes, void*) { \
    return latentops::result_shapes(latentops::find_operator(#op), ranks, shapes);                 \
  }

LATENTOPS_MINDSPORE_ENTRY(kv_rmsnorm_rope_cache)
LATENTOPS_MINDSPORE_ENTRY(norm_rope_reshape)
