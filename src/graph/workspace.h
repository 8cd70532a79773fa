// The memory that a graph allocates as it runs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#include "graph/spares.h"

namespace latentops::graph {

// As allocate_pages. Its std::bad_alloc says "[owner] what: could not allocate N bytes".
std::shared_ptr<std::byte> allocate_for(std::string_view owner, std::string_view what,
                                        size_t bytes);

// The kernels' workspace during one call of a run.
//
// New pages are slow to touch, so the memory is kept between calls. A model has hundreds of runs
// that are called in turn, and a workspace for each would add up, so all runs share the kept ones.
// A run that has used one calls `free_kept` when it is destroyed; the other runs then allocate
// again, and only what they need.
class Workspace {
 public:
  Workspace();
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace();

  // Its contents are undefined. `op` is the operator's name, for the error.
  std::span<std::byte> of_size(size_t bytes, std::string_view op);

  // Frees every kept workspace: at once, or when the call that is using it returns.
  static void free_kept();

  struct Memory {
    std::shared_ptr<std::byte> data;
    size_t size = 0;
    uint64_t frees_before = 0;  // how often free_kept had been called when it was allocated
  };

 private:
  Spares<Memory>::Loan memory_;
};

}  // namespace latentops::graph
