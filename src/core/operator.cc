// A call, from its checks to its kernel.
#include <algorithm>
#include <memory>

#include "core/arguments.h"
#include "core/operator.h"
#include "core/pool.h"
#include "core/tiling.h"
#include "latentops/check.h"
#include "latentops/registry.h"

namespace latentops {
namespace {

// As kernels expect it, but for the workspace.
Context completed(const Operator& op, Context context, Device device) {
  if (context.threads < 0 || context.threads > kMaxThreads) {
    refuse(ErrorKind::value, "threads", text("0 to ", kMaxThreads), text(context.threads));
  }
  if (context.threads == 0) context.threads = num_threads();
  if (context.parallel_for == nullptr) context.parallel_for = run_on_own_pool;
  if (!op.tiles.empty()) complete_tiles(op, context.tiles);
  context.device = device.index;
  return context;
}

size_t bytes_for(const Kernel& kernel, const void* args, const Context& context) {
  return kernel.workspace_size ? kernel.workspace_size(args, context) : 0;
}

bool is_castable(DType type) {
  return type == DType::fp16 || type == DType::bf16 || type == DType::fp32;
}

}  // namespace

constinit std::atomic<Observer> observer = nullptr;

const Argument& Operator::argument(std::string_view argument_name) const {
  for (const Argument& known : arguments) {
    if (known.name == argument_name) return known;
  }
  refuse(ErrorKind::value, text("[", name, "] argument"),
         one_of(arguments, [](const Argument& known) { return known.name; }),
         in_quotes(argument_name));
}

OutputSpecs Operator::output_specs(const void* args) const {
  return naming_errors(*this, [&] { return CheckedArguments(*this, args).outputs(); });
}

void Operator::check_outputs(const void* args) const {
  naming_errors(*this, [&] { CheckedArguments(*this, args).check_outputs(); });
}

size_t Operator::workspace_size(const void* args, const Context& context) const {
  return naming_errors(*this, [&] {
    const CheckedArguments checked(*this, args);
    return bytes_for(checked.kernel(context.reference), args,
                     completed(*this, context, checked.device()));
  });
}

CheckedCall prepare_call(const Operator& op, const Kernel& kernel, const void* args,
                         const Context& context, Device device) {
  CheckedCall call{op, kernel, args, completed(op, context, device), device};
  call.workspace_size = bytes_for(kernel, args, call.context);
  return call;
}

CheckedCall check_call(const Operator& op, const void* args, const Context& context) {
  CheckedArguments checked(op, args);
  const Kernel& kernel = checked.kernel(context.reference);
  checked.check_outputs();
  checked.check_memory();
  CheckedCall call = prepare_call(op, kernel, args, context, checked.device());
  if (context.workspace.data() != nullptr)
    checked.check_workspace(context.workspace, call.workspace_size);
  return call;
}

void launch(CheckedCall& call) {
  std::unique_ptr<std::byte[]> owned;
  if (call.context.workspace.data() == nullptr && call.device.type == DeviceType::cpu &&
      call.workspace_size > 0) {
    owned = std::make_unique_for_overwrite<std::byte[]>(call.workspace_size);
    call.context.workspace = {owned.get(), call.workspace_size};
  }
  if (const Observer observe = observer.load(std::memory_order_relaxed)) [[unlikely]]
    return observe(call);
  call.kernel.run(call.args, call.context);
}

void Operator::run(const void* args, const Context& context) const {
  naming_errors(*this, [&] {
    CheckedCall call = check_call(*this, args, context);
    if (check_indices && call.device.type == DeviceType::cpu) check_indices(args);
    launch(call);
  });
}

ArgumentTypes Operator::autocast(ArgumentTypes given, DType low) const {
  DType forced = DType::none;
  DType widest = DType::none;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Autocast rule = is_castable(given[i]) ? arguments[i].autocast : Autocast::keep;
    if (rule == Autocast::cache && forced == DType::none) forced = given[i];
    if (rule != Autocast::low && rule != Autocast::activation) continue;
    const DType own = rule == Autocast::low ? low : given[i];
    widest = widest == DType::none || widest == own ? own : DType::fp32;
  }
  const DType common = forced != DType::none ? forced : widest;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Autocast rule = is_castable(given[i]) ? arguments[i].autocast : Autocast::keep;
    if (rule == Autocast::low || rule == Autocast::activation) given[i] = common;
    if (rule == Autocast::fp32 || (rule == Autocast::weight && given[i] != common))
      given[i] = DType::fp32;
  }
  return given;
}

}  // namespace latentops
