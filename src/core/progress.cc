#include "core/progress.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <cstdint>

#include "core/spin.h"

namespace latentops {
namespace {

// Linux wakes only the sleepers whose bits meet the waker's.
uint32_t bit_for(int count) { return 1U << count % 32; }

void futex(std::atomic<int>& word, int operation, int value, uint32_t bits) {
  syscall(SYS_futex, &word, operation | FUTEX_PRIVATE_FLAG, value, nullptr, nullptr, bits);
}

}  // namespace

void Progress::advance() {
  const int count = ++count_;
  if (sleepers_ > 0) futex(count_, FUTEX_WAKE_BITSET, INT_MAX, bit_for(count));
}

void Progress::abandon() {
  count_ |= kAbandoned;
  futex(count_, FUTEX_WAKE_BITSET, INT_MAX, FUTEX_BITSET_MATCH_ANY);
}

bool Progress::wait_for(int count, std::chrono::microseconds patience) {
  int seen = count_;
  for (; seen < count; seen = count_) {
    if (spin_until(patience, [&] { return count_ != seen; })) continue;
    ++sleepers_;
    futex(count_, FUTEX_WAIT_BITSET, seen, bit_for(count));  // returns at once if it has moved
    --sleepers_;
  }
  return seen < kAbandoned;
}

}  // namespace latentops
