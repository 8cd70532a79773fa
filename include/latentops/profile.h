// Records the operators' calls. See docs/profiler.md.
//
//   latentops::Profile profile;
//   ...
//   std::cout << profile.table();
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "latentops/export.h"
#include "latentops/tensor.h"

namespace latentops {

// Times are in seconds. A figure that could not be measured is 0.
struct ProfiledCall {
  struct Operand {
    std::string_view name;
    DType dtype;
    Dims shape;
  };

  std::string_view op;
  std::string kernel;
  std::vector<Operand> tensors;
  Device device;
  int64_t lane = 0;  // the calling thread's id, or on a GPU the stream's handle
  int threads = 1;   // that the kernel used

  double start = 0;  // since the profile's
  double seconds = 0;
  double idle_before = 0;  // since the end of the lane's last call

  double bytes = 0;
  double operations = 0;
  double instructions_per_cycle = 0;

  // This machine's, as measured for such a call: bytes and operations a second.
  double bandwidth = 0;
  double peak = 0;

  // The time that each ceiling allows.
  double memory_seconds() const { return bandwidth > 0 ? bytes / bandwidth : 0; }
  double arithmetic_seconds() const { return peak > 0 ? operations / peak : 0; }
  bool is_bound_by_memory() const { return memory_seconds() >= arithmetic_seconds(); }
  // Of the ceiling that binds.
  double share() const {
    const double least = is_bound_by_memory() ? memory_seconds() : arithmetic_seconds();
    return seconds > 0 ? least / seconds : 0;
  }
};

// It records every thread's calls from its construction until stop(). Several may be on at once.
class LATENTOPS_API Profile {
 public:
  static constexpr int64_t kStandardCalls = 1 << 16;
  static constexpr int64_t kMostCalls = 1 << 24;

  // Calls after the first `max_calls` are only counted.
  explicit Profile(int64_t max_calls = kStandardCalls);
  Profile(const Profile&) = delete;
  Profile& operator=(const Profile&) = delete;
  ~Profile();

  void stop();
  int64_t dropped() const;

  // The rest wait for the GPUs' calls, and measure any ceiling that they have not yet.
  std::vector<ProfiledCall> calls() const;
  // A line for each kind of call, the costliest first; or for each call, in order.
  std::string table(bool each_call = false) const;
  // As Chrome trace JSON. Throws std::system_error.
  void save(const std::string& path) const;

  struct Log;

 private:
  std::unique_ptr<Log> log_;
};

}  // namespace latentops
