// The two halves of Operator::run, and where the profiler steps between them.
#pragma once

#include <atomic>

#include "latentops/check.h"
#include "latentops/registry.h"

namespace latentops {

struct CheckedCall {
  const Operator& op;
  const Kernel& kernel;
  const void* args;
  Context context;  // as kernels expect it, but it may lack a workspace
  Device device;
  size_t workspace_size = 0;
  size_t index_bytes = 0;  // at the start of the workspace, for the copies of its indices
};

// It reads no data, and so checks no index.
CheckedCall check_call(const Operator& op, const void* args, const Context& context);
// The same, for arguments like those that have passed.
CheckedCall prepare_call(const Operator& op, const Kernel& kernel, const void* args,
                         const Context& context, Device device);
// Checks the indices, and runs the kernel.
void launch(CheckedCall call);

// Unless it is null, it runs each call's kernel.
using Observer = void (*)(const CheckedCall& call);
extern constinit std::atomic<Observer> observer;

template <class Body>
auto naming_errors(const Operator& op, Body body) {
  try {
    return body();
  } catch (const Error& error) {
    throw Error(error.kind(), text("[", op.name, "] ", error.what()));
  }
}

}  // namespace latentops
