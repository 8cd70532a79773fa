#pragma once

#include <atomic>
#include <chrono>

namespace latentops {

// A count of finished steps, for which other threads can wait.
//
// A waiter spins while the count keeps moving, since the threads ahead of it are then running. If
// the count stands still, they may need this very core, so the waiter sleeps. A step wakes only
// those that wait for it, where std::atomic::notify_all would wake every thread at every step.
class Progress {
 public:
  // No thread may be waiting.
  void reset() { count_ = 0; }
  void advance();
  // Ends every wait, now and until reset(), as a step will never be finished.
  void abandon();

  // Until `count` steps are finished. False if it was abandoned. `patience` is how long to spin on
  // a count that stands still.
  bool wait_for(int count, std::chrono::microseconds patience);

 private:
  static constexpr int kAbandoned = 1 << 30;

  std::atomic<int> count_ = 0;
  std::atomic<int> sleepers_ = 0;
};

}  // namespace latentops
