#include <charconv>

#include "core/cpus.h"
#include "core/setting.h"
#include "latentops/check.h"
#include "latentops/runtime.h"

namespace latentops {
namespace {

[[noreturn]] void refuse_count(std::string_view argument, std::string_view got) {
  refuse(ErrorKind::value, argument, text("an integer from 1 to ", kMaxThreads), got);
}

int parse_count(std::string_view name, std::string_view value) {
  if (value.empty()) return UsableCpus().count();
  int threads = 0;
  const char* parsed = std::from_chars(value.data(), value.data() + value.size(), threads).ptr;
  if (parsed != value.data() + value.size() || threads < 1 || threads > kMaxThreads) {
    refuse_count(name, in_quotes(value));
  }
  return threads;
}

constinit Setting chosen_threads("LATENTOPS_NUM_THREADS", parse_count);

}  // namespace

int num_threads() { return chosen_threads.get(); }

void set_num_threads(int threads) {
  if (threads < 1 || threads > kMaxThreads) {
    refuse_count("[set_num_threads] threads", text(threads));
  }
  chosen_threads.set(threads);
}

}  // namespace latentops
