// The CPU's own counts for the calling thread, outside the kernel.
#pragma once

#include <linux/perf_event.h>

#include <cstdint>

#include "core/files.h"

namespace latentops::cpu {

struct Counts {
  uint64_t instructions = 0;
  uint64_t cycles = 0;
};

// Two of Linux's events, which are counted over the same time.
class Counters {
 public:
  explicit Counters(uint32_t type = PERF_TYPE_HARDWARE,
                    uint64_t instructions = PERF_COUNT_HW_INSTRUCTIONS,
                    uint64_t cycles = PERF_COUNT_HW_CPU_CYCLES);

  // Zeros where the system forbids it or, as in most virtual machines, has no counters.
  Counts read() const;

 private:
  Descriptor leader_;
  Descriptor follower_;
};

Counts counts_of_thread();

}  // namespace latentops::cpu
