#include "core/interrupt.h"

#include <ctime>
#include <utility>

namespace latentops {
namespace {

// Python needs its GIL to answer, for which it may wait 5 ms.
constexpr int64_t kPollEveryMs = 200;

thread_local Interruptible* innermost = nullptr;

// Good to a few milliseconds, and several times as cheap as the precise clock.
int64_t coarse_ms() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return now.tv_sec * 1000 + now.tv_nsec / 1'000'000;
}

}  // namespace

Interruptible::Interruptible(bool (*should_stop)())
    : should_stop_(should_stop), outer_(std::exchange(innermost, this)) {}

Interruptible::~Interruptible() { innermost = outer_; }

Interruptible* Interruptible::current() { return innermost; }

bool Interruptible::check() {
  if (stopped_.load(std::memory_order_relaxed)) throw Interrupted();
  if (innermost != this) return false;
  const int64_t now = coarse_ms();
  if (now < next_poll_ms_) return false;
  const bool is_first_check = std::exchange(next_poll_ms_, now + kPollEveryMs) == 0;
  if (is_first_check) return false;
  if (!should_stop_()) return true;
  stopped_ = true;
  throw Interrupted();
}

}  // namespace latentops
