#include "core/pool.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "core/cpus.h"
#include "core/progress.h"
#include "core/spin.h"

namespace latentops {
namespace {

// Waking a sleeping thread takes about 60 us, so a thread polls for about that long first.
constexpr std::chrono::microseconds kPoll{100};

// One job at a time. The caller is worker 0 and helper n is worker n, so from call to call each
// finds its share of the work in its own caches and memory node. The caller then does the shares
// that have not been started, so a job ends even if no helper ever turns up. A pool and its helpers
// last as long as the process.
class Pool {
 public:
  void run(int workers, void (*work)(void*, int), void* job) {
    if (is_busy_.exchange(true)) {  // The helpers work for another call.
      for (int worker = 0; worker < workers; ++worker) work(job, worker);
      return;
    }
    hire(workers - 1);
    work_ = work;
    job_ = job;
    has_spare_cpus_ = workers <= cpus_;
    finished_.reset();
    const int helping = std::min(workers - 1, static_cast<int>(helpers_.size()));
    for (int i = 0; i < helping; ++i) helpers_[i]->offer();
    work(job, 0);
    for (int worker = helping + 1; worker < workers; ++worker) work(job, worker);
    for (int i = helping - 1; i >= 0; --i) take(*helpers_[i], i + 1);
    finished_.wait_for(helping, patience());
    is_busy_ = false;
  }

 private:
  // On a cache line of its own, which its thread polls.
  struct alignas(64) Helper {
    void offer() {
      has_offer = true;
      if (!is_asleep) return;
      const std::scoped_lock lock(sleep);
      wake.notify_one();
    }

    std::atomic<bool> has_offer = false;
    std::atomic<bool> is_asleep = false;
    std::mutex sleep;
    std::condition_variable wake;
  };

  // With more threads than CPUs, one that polls only keeps another from its work.
  std::chrono::microseconds patience() const { return has_spare_cpus_ ? kPoll : kPoll.zero(); }

  void hire(int helpers) {
    if (std::ssize(helpers_) >= helpers) return;
    try {
      const UsableCpus usable;
      cpus_ = usable.count();
      helpers_.reserve(helpers);
      while (std::ssize(helpers_) < helpers) {
        auto helper = std::make_unique<Helper>();
        std::thread([this, usable, own = helper.get(), worker = std::ssize(helpers_) + 1] {
          usable.allow_this_thread();
          help(*own, static_cast<int>(worker));
        }).detach();
        helpers_.push_back(std::move(helper));
      }
    } catch (const std::exception&) {
      return;  // The system has no more threads or memory to give; the job needs no helper.
    }
  }

  // work_ and job_ cannot change while an offer that was taken is unfinished.
  void take(Helper& helper, int worker) {
    if (!helper.has_offer || !helper.has_offer.exchange(false)) return;
    work_(job_, worker);
    finished_.advance();
  }

  [[noreturn]] void help(Helper& own, int worker) {
    pthread_setname_np(pthread_self(), "latentops");
    const auto has_work = [&] { return own.has_offer.load(); };
    for (;;) {
      if (!spin_until(patience(), has_work)) {
        std::unique_lock lock(own.sleep);
        own.is_asleep = true;
        // One wait only: a helper that wakes too late for this job should poll for the next.
        if (!has_work()) own.wake.wait(lock);  // NOLINT(bugprone-spuriously-wake-up-functions)
        own.is_asleep = false;
      }
      take(own, worker);
    }
  }

  std::atomic<bool> is_busy_ = false;
  std::atomic<bool> has_spare_cpus_ = true;
  int cpus_ = 1;
  void (*work_)(void*, int) = nullptr;
  void* job_ = nullptr;
  Progress finished_;
  std::vector<std::unique_ptr<Helper>> helpers_;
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
