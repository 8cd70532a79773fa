#include "latentops/profile.h"

#include <pthread.h>

#include <algorithm>
#include <mutex>

#include "core/files.h"
#include "latentops/check.h"
#include "profile/record.h"
#include "profile/report.h"

namespace latentops {

struct Profile::Log {
  bool is_full() const { return std::ssize(records) >= max_calls; }

  int64_t max_calls;
  double origin = steady_seconds();
  std::vector<std::shared_ptr<const Record>> records{};
  int64_t dropped = 0;
};

namespace {

// The lock guards every log too.
struct Recording {
  std::mutex mutex;
  std::vector<Profile::Log*> logs;
};

Recording& recording() {
  static Recording& instance = *new Recording;
  // A forked child records nothing for its parent.
  [[maybe_unused]] static const int kWatching =
      pthread_atfork([] { instance.mutex.lock(); }, [] { instance.mutex.unlock(); },
                     [] {
                       instance.logs.clear();
                       observer = nullptr;
                       instance.mutex.unlock();
                     });
  return instance;
}

void observe(const CheckedCall& call) {
  auto& [mutex, logs] = recording();
  std::unique_lock lock(mutex);
  const bool has_room = !std::ranges::all_of(logs, &Profile::Log::is_full);
  lock.unlock();
  std::shared_ptr<const Record> record;
  if (has_room) {
    record = run_and_record(call);
  } else {
    call.kernel.run(call.args, call.context);
  }
  lock.lock();
  for (Profile::Log* log : logs) {
    if (log->is_full()) {
      ++log->dropped;
    } else if (record) {
      log->records.push_back(record);
    }
  }
}

}  // namespace

Profile::Profile(int64_t max_calls) : log_(std::make_unique<Log>(Log{max_calls})) {
  require(max_calls >= 1 && max_calls <= kMostCalls, "[profile] max_calls",
          text("1 to ", kMostCalls), max_calls);
  const std::scoped_lock lock(recording().mutex);
  recording().logs.push_back(log_.get());
  observer = observe;
}

Profile::~Profile() { stop(); }

void Profile::stop() {
  const std::scoped_lock lock(recording().mutex);
  std::erase(recording().logs, log_.get());
  if (recording().logs.empty()) observer = nullptr;
}

int64_t Profile::dropped() const {
  const std::scoped_lock lock(recording().mutex);
  return log_->dropped;
}

std::vector<ProfiledCall> Profile::calls() const {
  std::unique_lock lock(recording().mutex);
  const auto records = log_->records;
  lock.unlock();
  return completed(records, log_->origin);
}

std::string Profile::table(bool each_call) const { return table_of(calls(), dropped(), each_call); }

void Profile::save(const std::string& path) const {
  write_file("[profile] path", path, trace_of(calls(), dropped()));
}

}  // namespace latentops
