// A node of a MindSpore graph that runs a Python function on its tensors, where they lie.
//
// The node's first arguments stand for its results: an empty tensor [0, ...] for a result [...].
// Then comes the recipe, which is never empty. python/latentops/mindspore/_host.py reads it.
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <vector>

#include "latentops/export.h"

namespace {

// It returns 1 if it succeeded, and may otherwise leave a message in `error`. The test is for
// exactly 1, because ctypes does not set the result of a callback that an exception escapes from,
// such as KeyboardInterrupt: it may then be any number.
using Host = int (*)(int count, void** data, int* ranks, int64_t** shapes, const char** types,
                     char* error, size_t error_size);

std::atomic<Host> host = nullptr;

}  // namespace

extern "C" LATENTOPS_API void latentops_set_host(Host function) { host = function; }

// A status would reach the user as a bare number, but MindSpore reports an exception's message.
extern "C" LATENTOPS_API int latentops_host(int count, void** data, int* ranks, int64_t** shapes,
                                            const char** types, void*, void*) {
  const Host function = host;
  if (function == nullptr) throw std::runtime_error("[latentops] import latentops.mindspore first");
  std::array<char, 1024> error = {"[latentops] the call was interrupted"};
  if (function(count, data, ranks, shapes, types, error.data(), error.size()) != 1) {
    throw std::runtime_error(error.data());
  }
  return 0;
}

// MindSpore finds a function by its C name, and yet expects a std::vector from it.
#if defined(__clang__)
#pragma clang diagnostic ignored "-Wreturn-type-c-linkage"
#endif

// For dynamic shapes. MindSpore shows this function no values, and not even how many arguments.
// So the loop reads shapes until it meets the recipe, the first argument whose first size is
// positive. Each argument before that is a result's placeholder: its first size is 0, or negative
// if MindSpore does not know it, and its other sizes are the result's. The {1} at the end is the
// node's last result, which nothing uses.
// NOLINTNEXTLINE(readability-identifier-naming): MindSpore chooses the name.
extern "C" LATENTOPS_API std::vector<std::vector<int64_t>> latentops_hostInferShape(
    int* ranks, int64_t** shapes, void*) {
  std::vector<std::vector<int64_t>> results;
  for (int i = 0; shapes[i][0] <= 0; ++i) results.emplace_back(shapes[i] + 1, shapes[i] + ranks[i]);
  results.push_back({1});
  return results;
}
