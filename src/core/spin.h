#pragma once

#include <chrono>

namespace latentops {

// Polls for at most `limit`, and returns whether done() became true.
template <class Done>
bool spin_until(std::chrono::microseconds limit, Done done) {
  if (done()) return true;
  using Clock = std::chrono::steady_clock;
  const auto deadline = Clock::now() + limit;
  while (!done()) {
    if (Clock::now() > deadline) return false;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
  return true;
}

}  // namespace latentops
