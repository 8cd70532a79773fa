#include <sched.h>

#include <algorithm>
#include <charconv>
#include <fstream>
#include <thread>

#include "core/setting.h"
#include "latentops/check.h"
#include "latentops/numbers.h"
#include "latentops/runtime.h"

namespace latentops {
namespace {

// Threads beyond a container's CPU quota would only get the whole process throttled.
int usable_cpus() {
  cpu_set_t allowed;
  int64_t cpus = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                     ? CPU_COUNT(&allowed)
                     : static_cast<int>(std::thread::hardware_concurrency());
  int64_t quota = 0;
  int64_t period = 0;
  if (std::ifstream limit("/sys/fs/cgroup/cpu.max"); limit >> quota >> period && period > 0) {
    cpus = std::min(cpus, ceil_div(quota, period));
  }
  return static_cast<int>(std::clamp<int64_t>(cpus, 1, kMaxThreads));
}

[[noreturn]] void refuse_count(std::string_view argument, std::string_view got) {
  refuse(ErrorKind::value, argument, text("an integer from 1 to ", kMaxThreads), got);
}

int parse_count(std::string_view name, std::string_view value) {
  if (value.empty()) return usable_cpus();
  int threads = 0;
  const char* parsed = std::from_chars(value.data(), value.data() + value.size(), threads).ptr;
  if (parsed != value.data() + value.size() || threads < 1 || threads > kMaxThreads) {
    refuse_count(name, in_quotes(value));
  }
  return threads;
}

constinit Setting chosen("LATENTOPS_NUM_THREADS", parse_count);

}  // namespace

int num_threads() { return chosen.get(); }

void set_num_threads(int threads) {
  if (threads < 1 || threads > kMaxThreads) {
    refuse_count("[set_num_threads] threads", text(threads));
  }
  chosen.set(threads);
}

}  // namespace latentops
