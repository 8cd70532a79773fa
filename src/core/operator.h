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
};

// It reads no data, and so checks no index.
CheckedCall check_call(const Operator& op, const void* args, const Context& context);
// The same, for arguments like those that have passed.
CheckedCall prepare_call(const Operator& op, const Kernel& kernel, const void* args,
                         const Context& context, Device device);
void launch(CheckedCall& call);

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
