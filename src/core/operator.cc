// A call, from its checks to its kernel.
#include <algorithm>
#include <array>
#include <memory>

#include "core/arguments.h"
#include "core/index_copies.h"
#include "core/operator.h"
#include "core/out_of_memory.h"
#include "core/pool.h"
#include "core/tiling.h"
#include "cpu/isa.h"
#include "cpu/streaming.h"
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

void run_kernel(const CheckedCall& call) {
  if (call.op.check_indices && call.device.type == DeviceType::cpu)
    call.op.check_indices(call.args);
  if (const Observer observe = observer.load(std::memory_order_relaxed)) [[unlikely]]
    return observe(call);
  call.kernel.run(call.args, call.context);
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
    return prepare_call(*this, checked.kernel(context.reference), args, context, checked.device())
        .workspace_size;
  });
}

CheckedCall prepare_call(const Operator& op, const Kernel& kernel, const void* args,
                         const Context& context, Device device) {
  CheckedCall call{op, kernel, args, completed(op, context, device), device};
  if (device.type == DeviceType::cpu) call.index_bytes = index_copies_bytes(op, args);
  call.workspace_size =
      call.index_bytes + (kernel.workspace_size ? kernel.workspace_size(args, call.context) : 0);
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

void launch(CheckedCall call) {
  // A graph prepares a call once and launches it often, and these settings may change in between.
  call.context.isa = cpu::active_isa();
  call.context.stream_from_bytes = cpu::stream_outputs_from();
  // For the tokens of a decode step, malloc would take up to a tenth of the call.
  std::array<std::byte, 16384> on_stack;
  std::unique_ptr<std::byte[]> on_heap;
  const size_t bytes = call.workspace_size;
  if (call.context.workspace.data() == nullptr && call.device.type == DeviceType::cpu &&
      bytes > 0) {
    if (bytes > on_stack.size()) {
      on_heap.reset(new (std::nothrow) std::byte[bytes]);
      if (on_heap == nullptr) throw OutOfMemory(call.op.name, "workspace", bytes);
    }
    call.context.workspace = {on_heap ? on_heap.get() : on_stack.data(), bytes};
  }
  if (call.index_bytes == 0) return run_kernel(call);
  Call with_copies(call.op, call.args);
  copy_indices(with_copies, Arena(call.context.workspace));
  call.args = with_copies.args();
  call.context.workspace = call.context.workspace.subspan(call.index_bytes);
  run_kernel(call);
}

void Operator::run(const void* args, const Context& context) const {
  naming_errors(*this, [&] { launch(check_call(*this, args, context)); });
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

std::array<DType, 24> Operator::autocast(std::array<DType, 24> given, DType low) const {
  ArgumentTypes all{};
  std::ranges::copy(given, all.begin());
  std::copy_n(autocast(all, low).begin(), given.size(), given.begin());
  return given;
}

}  // namespace latentops
