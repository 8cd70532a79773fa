// How a caller stops a long call, as Python does at Ctrl-C. Kernels that write no cache check for
// it, and leave their outputs partly written. A graph's run also checks between its steps.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>

#include "latentops/export.h"

namespace latentops {

struct LATENTOPS_API Interrupted : std::exception {
  const char* what() const noexcept override { return "the call was interrupted"; }
};

// While one lives, long calls on its thread ask `should_stop` about five times a second, on that
// thread. Once it says so, they throw Interrupted.
class LATENTOPS_API Interruptible {
 public:
  explicit Interruptible(bool (*should_stop)());
  Interruptible(const Interruptible&) = delete;
  Interruptible& operator=(const Interruptible&) = delete;
  ~Interruptible();

  // This thread's, or null.
  static Interruptible* current();
  // Any thread that works on the call may do this. It takes about 10 ns. Returns whether it
  // asked `should_stop`, which may have run any code on this thread.
  bool check();

 private:
  bool (*should_stop_)();
  Interruptible* outer_;
  int64_t next_poll_ms_ = 0;  // 0 until the first check
  std::atomic<bool> stopped_ = false;
};

// A kernel makes one on the calling thread, and its workers call it between pieces of work.
class InterruptCheck {
 public:
  bool operator()() const { return call_ != nullptr && call_->check(); }

 private:
  Interruptible* call_ = Interruptible::current();
};

}  // namespace latentops
