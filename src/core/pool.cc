#include "core/pool.h"

#include <pthread.h>

#include <array>
#include <atomic>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>

#include "core/cpus.h"
#include "core/progress.h"
#include "core/spin.h"
#include "latentops/runtime.h"

namespace latentops {
namespace {

// Waking a sleeping thread takes about 60 us, so a thread polls for about that long first.
constexpr std::chrono::microseconds kPoll{100};

// One job at a time, as numbered tickets. The caller takes tickets too, so a job ends even if no
// helper ever turns up. Each helper tries its own number first, so that from call to call it finds
// its share of the work in its own caches and memory node. A pool and its helpers last as long as
// the process.
class Pool {
 public:
  void run(int workers, void (*work)(void*, int), void* job) {
    // A plug-in may ask for any number of workers. If the pool is busy, it works for another call.
    if (workers > kMaxThreads || is_busy_.exchange(true)) {
      for (int worker = 0; worker < workers; ++worker) work(job, worker);
      return;
    }
    hire(workers - 1);
    work_ = work;
    job_ = job;
    has_spare_cpus_ = workers <= cpus_;
    finished_.reset();
    workers_ = workers;
    for (int worker = 1; worker < workers; ++worker)
      is_taken_[worker].store(false, std::memory_order_relaxed);
    tickets_ = workers - 1;
    if (sleepers_ > 0) {
      const std::scoped_lock lock(sleep_);
      for (int helper = 1; helper < workers; ++helper) wake_.notify_one();
    }
    work(job, 0);
    take_tickets(0);
    finished_.wait_for(workers - 1, patience());
    is_busy_ = false;
  }

 private:
  // With more threads than CPUs, one that polls only keeps another from its work.
  std::chrono::microseconds patience() const { return has_spare_cpus_ ? kPoll : kPoll.zero(); }

  void hire(int helpers) {
    if (helpers_ >= helpers) return;
    try {
      const UsableCpus usable;
      cpus_ = usable.count();
      for (; helpers_ < helpers; ++helpers_) {
        std::thread([this, usable, number = helpers_ + 1] {
          usable.allow_this_thread();
          help(number);
        }).detach();
      }
    } catch (const std::exception&) {
      return;  // The system has no more threads or memory to give; the job needs no helper.
    }
  }

  // A ticket is the right to one of the numbers that are left, so the search ends.
  int take_number(int own) {
    int number = own > 0 && own < workers_ ? own : workers_ - 1;
    while (is_taken_[number] || is_taken_[number].exchange(true))
      number = number > 1 ? number - 1 : workers_ - 1;
    return number;
  }

  // The job cannot change while a ticket that was taken is unfinished.
  void take_tickets(int own) {
    for (int ticket = tickets_; ticket > 0;) {
      if (!tickets_.compare_exchange_weak(ticket, ticket - 1)) continue;
      work_(job_, take_number(own));
      finished_.advance();
      ticket = tickets_;
    }
  }

  [[noreturn]] void help(int number) {
    pthread_setname_np(pthread_self(), "latentops");
    const auto has_work = [&] { return tickets_ > 0; };
    for (;;) {
      if (!spin_until(patience(), has_work)) {
        std::unique_lock lock(sleep_);
        ++sleepers_;
        // One wait only: a helper that wakes too late for this job should poll for the next.
        if (!has_work()) wake_.wait(lock);  // NOLINT(bugprone-spuriously-wake-up-functions)
        --sleepers_;
      }
      take_tickets(number);
    }
  }

  std::atomic<bool> is_busy_ = false;
  std::atomic<bool> has_spare_cpus_ = true;
  int helpers_ = 0;
  int cpus_ = 1;
  void (*work_)(void*, int) = nullptr;
  void* job_ = nullptr;
  int workers_ = 0;
  std::atomic<int> tickets_ = 0;
  Progress finished_;
  std::atomic<int> sleepers_ = 0;
  std::mutex sleep_;
  std::condition_variable wake_;
  std::array<std::atomic<bool>, kMaxThreads> is_taken_{};
};

std::atomic<Pool*> current_pool = nullptr;

// A forked child has none of the helpers, and may have their locks held. It starts afresh.
[[gnu::constructor]] void forget_pool_on_fork() {
  pthread_atfork(nullptr, nullptr, [] { current_pool = nullptr; });
}

Pool& own_pool() {
  Pool* pool = current_pool;
  if (pool != nullptr) return *pool;
  auto fresh = std::make_unique<Pool>();
  return current_pool.compare_exchange_strong(pool, fresh.get()) ? *fresh.release() : *pool;
}

}  // namespace

void run_on_own_pool(void* /*unused*/, int workers, void (*work)(void*, int), void* job) {
  own_pool().run(workers, work, job);
}

}  // namespace latentops
