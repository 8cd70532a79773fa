// How a kernel reports a bad index, for check_device_errors() to find.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "cuda/queue.h"

namespace latentops::cuda {

// What was expected of a value, given a limit.
enum class Rule : int32_t { below, from_zero_below, sum };

// Each device has one. The names are the host's string literals, which a kernel only passes on.
struct Fault {
  int is_raised;
  Rule rule;
  const char* op;
  const char* argument;
  int64_t limit;
  int64_t value;
  int64_t position;
};

class Alarm {
 public:
  Alarm() = default;
  Alarm(const Queue& queue, const char* argument);

  // The first to come is kept, whatever its position.
  __device__ void raise(Rule rule, int64_t limit, int64_t value, int64_t position) const {
    if (atomicCAS(&fault_->is_raised, 0, 1) == 0)
      *fault_ = {1, rule, op_, argument_, limit, value, position};
  }

 private:
  Fault* fault_ = nullptr;
  const char* op_ = nullptr;
  const char* argument_ = nullptr;
};

}  // namespace latentops::cuda
