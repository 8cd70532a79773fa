#include "cpu/counters.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <optional>
#include <utility>

#include "core/thread_id.h"

namespace latentops::cpu {
namespace {

int open_event(uint32_t type, uint64_t event, int leader) {
  perf_event_attr wanted{};
  wanted.size = sizeof wanted;
  wanted.type = type;
  wanted.config = event;
  wanted.read_format = PERF_FORMAT_GROUP;
  wanted.exclude_kernel = wanted.exclude_hv = 1;
  return static_cast<int>(
      syscall(SYS_perf_event_open, &wanted, 0, -1, leader, PERF_FLAG_FD_CLOEXEC));
}

}  // namespace

Counters::Counters(uint32_t type, uint64_t instructions, uint64_t cycles)
    : leader_(open_event(type, instructions, -1)),
      follower_(leader_.number() < 0 ? -1 : open_event(type, cycles, leader_.number())) {}

Counts Counters::read() const {
  std::array<uint64_t, 3> group{};  // how many there are, then each
  if (follower_.number() < 0 ||
      ::read(leader_.number(), group.data(), sizeof group) != sizeof group)
    return {};
  return {group[1], group[2]};
}

Counts counts_of_thread() {
  thread_local std::optional<Counters> counters;
  thread_local pid_t owner = 0;  // After a fork, the old ones count the parent.
  if (const pid_t thread = thread_id(); std::exchange(owner, thread) != thread || !counters)
    counters.emplace();
  return counters->read();
}

}  // namespace latentops::cpu
