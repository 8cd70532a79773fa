#pragma once

#include <chrono>
#include <thread>

namespace latentops {

// Waking a sleeping thread takes about 60 us, so a thread polls for about that long first.
template <class Done>
bool spin_until(Done done) {
  if (done()) return true;
  using Clock = std::chrono::steady_clock;
  const auto deadline = Clock::now() + std::chrono::microseconds(100);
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

// For what a running thread is about to do.
template <class Done>
void wait_until(Done done) {
  while (!spin_until(done)) std::this_thread::yield();
}

}  // namespace latentops
