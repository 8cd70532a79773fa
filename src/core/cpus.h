// The CPUs that this process may use.
#pragma once

#include <sched.h>

#include <array>
#include <cstdint>
#include <string>

#include "latentops/runtime.h"

namespace latentops {

class UsableCpus {
 public:
  // Those of the calling thread, and any that an OpenMP runtime took from it when it bound it.
  UsableCpus();

  // No more than the cgroups' quota: further threads would only get the whole process throttled.
  int count() const { return count_; }
  // A new thread inherits its maker's CPUs, which may be just one.
  void allow_this_thread() const;

 private:
  std::array<cpu_set_t, 8192 / CPU_SETSIZE> allowed_{};  // Linux's largest configuration
  int count_;
};

// The least quota, in whole CPUs, of this process's cgroups and their ancestors, in version 1 or 2.
// kMaxThreads if there is none. `root` goes before every path, for tests.
int64_t cgroup_quota(const std::string& root = "");

}  // namespace latentops
