#pragma once

#include <atomic>
#include <cstdlib>
#include <string_view>

namespace latentops {

// A process-wide number that is not negative. Until it is set, it comes from an environment
// variable. A bad variable makes every read throw, rather than be ignored.
class Setting {
 public:
  // Gets the variable's name, for errors, and its text, which is empty if it is not set.
  using Parse = int (*)(std::string_view name, std::string_view value);

  constexpr Setting(const char* variable, Parse parse) : variable_(variable), parse_(parse) {}

  int get() {
    int value = value_.load(std::memory_order_relaxed);
    if (value >= 0) return value;
    const char* given = std::getenv(variable_);
    const int parsed = parse_(variable_, given == nullptr ? "" : given);
    return value_.compare_exchange_strong(value, parsed) ? parsed : value;
  }

  void set(int value) { value_.store(value, std::memory_order_relaxed); }

 private:
  const char* variable_;
  Parse parse_;
  std::atomic<int> value_ = -1;
};

}  // namespace latentops
