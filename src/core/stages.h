// For an operator that is a chain of others, with the values between them in its workspace.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "core/arena.h"
#include "latentops/registry.h"
#include "latentops/schema.h"

namespace latentops {

// One description of the chain both sizes the workspace and runs. The stages are not checked: the
// operator's own checks must cover theirs.
class Stages {
 public:
  enum class Mode { size, run, reference };

  Stages(const Context& context, Mode mode)
      : context_(context),
        mode_(mode),
        arena_(mode == Mode::size ? Arena() : Arena(context.workspace)) {}

  // A dense tensor that lasts until the chain ends.
  Tensor make(DType type, const Dims& shape) {
    Tensor tensor(nullptr, type, shape);
    tensor.data = arena_.take(tensor.elements() * size_of(type));
    return tensor;
  }

  template <class Args>
  void operator()(const Args& args) {
    static const Operator& op = find_operator(Args::kName);
    if (mode_ == Mode::reference) return op.forward.reference.run(&args, context_);
    static const Kernel& kernel = std::ranges::find_if(op.forward.backends, [](const auto& each) {
                                    return each.device == DeviceType::cpu;
                                  })->kernel;
    Context context = context_;
    if (mode_ == Mode::size) {
      const size_t own = kernel.workspace_size ? kernel.workspace_size(&args, context) : 0;
      most_ = std::max(most_, arena_.size() + own);
      return;
    }
    std::byte* const rest = arena_.take(0);
    context.workspace = {rest, std::to_address(context_.workspace.end())};
    kernel.run(&args, context);
  }

  size_t workspace_size() const { return std::max(most_, arena_.size()); }

 private:
  const Context& context_;
  Mode mode_;
  Arena arena_;
  size_t most_ = 0;
};

// `chain(args, stages)` becomes the CPU's kernel and, of the stages' references, the reference.
template <auto chain, class Args>
void add_stages(Schema<Args>& schema) {
  const auto size = [](const Args& args, const Context& context) {
    Stages stages(context, Stages::Mode::size);
    chain(args, stages);
    return stages.workspace_size();
  };
  const auto run = [](const Args& args, const Context& context) {
    Stages stages(context, Stages::Mode::run);
    chain(args, stages);
  };
  schema.kernel(DeviceType::cpu, run, size);
  schema.reference([size](const Args& args) {
    std::vector<std::byte> memory(size(args, {.threads = 1}));
    const Context context{.workspace = memory, .threads = 1};
    Stages stages(context, Stages::Mode::reference);
    chain(args, stages);
  });
}

}  // namespace latentops
