#include "cpu/streaming.h"

#include <algorithm>
#include <array>
#include <functional>

#include "core/setting.h"
#include "latentops/check.h"
#include "latentops/runtime.h"

namespace latentops {
namespace {

enum Policy { kAuto, kAlways, kNever };
constexpr std::array<std::string_view, 3> kNames = {"auto", "always", "never"};

int policy_named(std::string_view argument, std::string_view name) {
  const auto* found = std::ranges::find(kNames, name);
  if (found == kNames.end()) {
    refuse(ErrorKind::value, argument, one_of(kNames, std::identity{}), in_quotes(name));
  }
  return static_cast<int>(found - kNames.begin());
}

constinit Setting chosen_policy("LATENTOPS_STREAMING",
                                [](std::string_view name, std::string_view value) {
                                  return policy_named(name, value.empty() ? kNames[kAuto] : value);
                                });

}  // namespace

std::string_view streaming() { return kNames[chosen_policy.get()]; }

void set_streaming(std::string_view policy) {
  chosen_policy.set(policy_named("[set_streaming] policy", policy));
}

bool cpu::should_stream(bool would_pay) {
  const int policy = chosen_policy.get();
  return policy == kAuto ? would_pay : policy == kAlways;
}

int64_t cpu::stream_outputs_from() {
  const int policy = chosen_policy.get();
  return policy == kAuto ? kStreamOutputFrom : policy == kAlways ? 0 : INT64_MAX;
}

}  // namespace latentops
