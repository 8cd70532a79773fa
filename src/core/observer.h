// Where the profiler steps into a call.
#pragma once

#include <atomic>

#include "latentops/registry.h"

namespace latentops {

struct CheckedCall {
  const Operator& op;
  const Kernel& kernel;
  const void* args;
  const Context& context;
  Device device;
};

// Unless it is null, it runs each call's kernel.
using Observer = void (*)(const CheckedCall& call);
extern constinit std::atomic<Observer> observer;

}  // namespace latentops
