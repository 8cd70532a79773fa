// All that a plug-in needs. It links no library of ours. See docs/plugins.md.
//
//   latentops::Declaration declare() { latentops::Schema<Args> schema; ...; return schema.finish();
//   } LATENTOPS_PLUGIN("my_kernels", declare)
#pragma once

#include <algorithm>
#include <exception>
#include <initializer_list>
#include <memory>
#include <new>
#include <string>
#include <string_view>
#include <vector>

#include "latentops/check.h"
#include "latentops/loops.h"
#include "latentops/numbers.h"
#include "latentops/plugin_abi.h"
#include "latentops/schema.h"
#include "latentops/simd_kernels.h"

// Once in a plug-in, outside any namespace: its name, then each operator's declaring function.
#define LATENTOPS_PLUGIN(name, ...)                                                   \
  extern "C" const latentops_plugin_info* LATENTOPS_PLUGIN_ENTRY(void) {              \
    static const auto* const exported = new latentops::Exported(name, {__VA_ARGS__}); \
    return &exported->info();                                                         \
  }

namespace latentops {

// Declarations as C structs. No exception crosses the boundary.
class Exported {
 public:
  Exported(const char* name, std::initializer_list<Declaration (*)()> declarers) {
    info_.abi = LATENTOPS_PLUGIN_ABI;
    info_.name = name;
    const latentops_status status = guarded(failure_, [&] {
      std::vector<const char*> descriptions;
      std::vector<latentops_hook> rules;
      info_.operators = each(declarers, [&](auto declare) {
        const Declaration& op = keep(declare());
        descriptions.push_back(op.description.c_str());
        rules.push_back(rule_of(op));
        return convert(op);
      });
      info_.descriptions = keep(std::move(descriptions)).data();
      info_.declines = keep(std::move(rules)).data();
      info_.operator_count = declarers.size();
    });
    if (status != LATENTOPS_OK) info_.error = failure_.message;
  }

  const latentops_plugin_info& info() const { return info_; }

 private:
  static void say(latentops_frame& frame, std::string_view message) {
    frame.message[message.copy(frame.message, sizeof frame.message - 1)] = '\0';
  }

  template <class Body>
  static latentops_status guarded(latentops_frame& frame, Body body) {
    const auto fail = [&](latentops_status status, std::string_view message) {
      say(frame, message);
      return status;
    };
    try {
      body();
      return LATENTOPS_OK;
    } catch (const Error& error) {
      return fail(static_cast<latentops_status>(error.kind()), error.what());
    } catch (const std::bad_alloc&) {
      return fail(LATENTOPS_OUT_OF_MEMORY, "out of memory");
    } catch (const std::exception& error) {
      return fail(LATENTOPS_INTERNAL_ERROR, error.what());
    } catch (...) {
      return fail(LATENTOPS_INTERNAL_ERROR, "an exception of unknown type");
    }
  }

  // `answer(function, frame)` captures nothing.
  template <class Function, class Answer>
  static latentops_hook hook(const Function& function, Answer /*answer*/) {
    if (!function) return {};
    const auto call = [](const void* state, latentops_frame* frame) {
      return guarded(*frame, [&] { Answer{}(*static_cast<const Function*>(state), *frame); });
    };
    return {call, &function};
  }

  static Context context_in(const latentops_frame& frame) {
    const latentops_context& given = *frame.context;
    Context context{.workspace = {static_cast<std::byte*>(given.workspace), given.workspace_size},
                    .threads = given.threads,
                    .parallel_for = given.parallel_for,
                    .pool = given.pool,
                    .stream = given.stream};
    std::ranges::copy(frame.tiles, context.tiles.begin());
    context.device = frame.device_index;
    context.isa = Isa{frame.isa};
    context.stream_from_bytes = frame.stream_from_bytes;
    return context;
  }

  template <class T>
  const T& keep(T value) {
    const auto held = std::make_shared<T>(std::move(value));
    kept_.push_back(held);
    return *held;
  }

  template <class Items, class Convert,
            class Result = std::invoke_result_t<Convert, typename Items::value_type>>
  const Result* each(const Items& items, Convert convert_one) {
    std::vector<Result> converted;
    converted.reserve(items.size());
    for (const auto& item : items) converted.push_back(convert_one(item));
    return keep(std::move(converted)).data();
  }

  template <class T>
  auto each(const std::vector<T>& items) {
    return each(items, [&](const T& item) { return this->convert(item); });
  }

  static int32_t convert(DType type) { return static_cast<int32_t>(type); }

  latentops_choice convert(const Choice& choice) {
    return {keep(std::string(choice.name)).c_str(), choice.value};
  }

  static latentops_axis convert(const OutputRule::Axis& axis) {
    return {axis.argument, axis.axis,
            hook(axis.compute, [](auto& size, auto& frame) { frame.size = size(frame.args); }),
            axis.reads_only_widths ? 1 : 0, axis.adds ? 1 : 0};
  }

  static latentops_tile convert(const Tile& tile) {
    return {tile.name.c_str(), tile.standard, tile.candidates.data(), tile.candidates.size(),
            tile.changes_bits ? 1 : 0};
  }

  static latentops_kernel convert(const Pass::Backend& backend) {
    return {static_cast<int32_t>(backend.device), runner(backend.kernel),
            hook(backend.kernel.workspace_size, [](auto& size, auto& frame) {
              frame.size = static_cast<int64_t>(size(frame.args, context_in(frame)));
            })};
  }

  static latentops_hook runner(const Kernel& kernel) {
    return hook(kernel.run, [](auto& run, auto& frame) { run(frame.args, context_in(frame)); });
  }

  static latentops_hook rule_of(const Declaration& op) {
    return hook(op.declines, [](auto& declines, auto& frame) {
      const Site site{.follows_operator = (frame.site & LATENTOPS_FOLLOWS_OPERATOR) != 0,
                      .is_transposed = (frame.site & LATENTOPS_IS_TRANSPOSED) != 0,
                      .host_compiles = (frame.site & LATENTOPS_HOST_COMPILES) != 0};
      say(frame, declines(frame.args, site));
    });
  }

  latentops_argument convert(const Argument& argument) {
    const int flags = (argument.optional ? LATENTOPS_OPTIONAL : 0) |
                      (argument.numbered ? LATENTOPS_NUMBERED : 0) |
                      (argument.is_differentiated ? LATENTOPS_DIFFERENTIATED : 0) |
                      (argument.is_saved ? LATENTOPS_SAVED : 0);
    return {.name = argument.name.c_str(),
            .role = static_cast<int32_t>(argument.role),
            .offset = argument.offset,
            .flags = static_cast<uint32_t>(flags),
            .autocast = static_cast<int32_t>(argument.autocast),
            .types = each(argument.types),
            .type_count = argument.types.size(),
            .choices = each(argument.choices),
            .choice_count = argument.choices.size(),
            .like = argument.rule.like,
            .dtype = convert(argument.rule.dtype),
            .only_if = argument.rule.only_if,
            .axes = each(argument.rule.axes),
            .axis_count = argument.rule.axes.size()};
  }

  latentops_pass convert(const Pass& pass) {
    return {each(pass.backends), pass.backends.size(), runner(pass.reference),
            hook(pass.cost, [](auto& cost_of, auto& frame) {
              const Cost cost = cost_of(frame.args);
              frame.operations = cost.operations;
              frame.bytes = cost.bytes;
              frame.in_bf16 = cost.in_bf16 ? 1 : 0;
            })};
  }

  latentops_operator convert(const Declaration& op) {
    const auto checker = [](auto& check, auto& frame) { check(frame.args); };
    return {.name = op.name.c_str(),
            .defaults = op.defaults.data(),
            .args_size = op.defaults.size(),
            .arguments = each(op.arguments),
            .argument_count = op.arguments.size(),
            .check = hook(op.check, checker),
            .check_indices = hook(op.check_indices, checker),
            .forward = convert(op.forward),
            .backward = convert(op.backward),
            .tiles = each(op.tiles),
            .tile_count = op.tiles.size(),
            .fp64_by_reference = op.fp64_by_reference ? 1 : 0,
            .patterns = each(op.patterns, [](const std::string& one) { return one.c_str(); }),
            .pattern_count = op.patterns.size()};
  }

  std::vector<std::shared_ptr<const void>> kept_;
  latentops_frame failure_{};
  latentops_plugin_info info_{};
};

}  // namespace latentops
