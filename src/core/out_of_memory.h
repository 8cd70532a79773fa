#pragma once

#include <cstddef>
#include <new>
#include <stdexcept>
#include <string_view>

#include "latentops/check.h"
#include "latentops/export.h"

namespace latentops {

// A std::bad_alloc that says "[owner] what: could not allocate N bytes".
class LATENTOPS_API OutOfMemory : public std::bad_alloc {
 public:
  OutOfMemory(std::string_view owner, std::string_view wanted, size_t bytes)
      : message_(text("[", owner, "] ", wanted, ": could not allocate ", bytes, " bytes")) {}

  const char* what() const noexcept override { return message_.what(); }

 private:
  std::runtime_error message_;  // Unlike a string, it can be copied without throwing.
};

}  // namespace latentops
