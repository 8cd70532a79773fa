#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

#include "latentops/export.h"

namespace latentops {

// The numbers are the C ABI's statuses.
enum class ErrorKind {
  type = 1,    // a wrong element type or device
  value = 2,   // a wrong shape or option, or an output that cannot be written
  index = 3,   // an index past the end of a cache
  plugin = 5,  // any other exception from a plug-in's code
  device = 6,  // a failure of the CUDA runtime, such as a missing driver
};

// But for the last two kinds, a refused call. Nothing has been written, and the text is
// "[op] argument: expected X, got Y".
class LATENTOPS_API Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  ErrorKind kind() const { return kind_; }

 private:
  ErrorKind kind_;
};

// Throws "argument: expected X, got Y". The operator's name is put in front on the way out.
[[noreturn, gnu::cold, gnu::noinline]] inline void refuse(ErrorKind kind, std::string_view argument,
                                                          std::string_view expected,
                                                          std::string_view got) {
  throw Error(
      kind,
      std::string(argument).append(": expected ").append(expected).append(", got ").append(got));
}

}  // namespace latentops
