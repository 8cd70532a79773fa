#pragma once

#include <stdexcept>
#include <string>

#include "latentops/export.h"

namespace latentops {

enum class ErrorKind {
  type,    // a wrong element type or device
  value,   // a wrong shape or option, or an output that cannot be written
  index,   // an index past the end of a cache
  device,  // a failure of the CUDA runtime, such as a missing driver
};

// But for kind device, a refused call. Nothing has been written, and the text is
// "[op] argument: expected X, got Y".
class LATENTOPS_API Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  ErrorKind kind() const { return kind_; }

 private:
  ErrorKind kind_;
};

}  // namespace latentops
