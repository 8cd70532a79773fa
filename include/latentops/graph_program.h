// Running a graph: a Run for a host that does the rest itself, or a Program for the whole.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "latentops/graph.h"

namespace latentops::graph {

// CPU memory, on huge pages where the system has them. Its std::bad_alloc gives the size.
LATENTOPS_API std::shared_ptr<std::byte> allocate_pages(size_t bytes);

// The position just past the run that starts at the node `first`.
LATENTOPS_API size_t end_of_run(const Graph& graph, size_t first);

// Neighbouring operators as one call. Their arguments are checked at the first call, and again only
// if a layout changes. Indices are always checked. Threads may share it. The kernels'
// workspace on the CPU is kept between calls, and freed with the run.
class LATENTOPS_API Run {
 public:
  // The run that starts at the node `first`, which is an operator.
  Run(const Graph& graph, size_t first);

  // What it takes from before it, and those of its results that have no place in the arena.
  const std::vector<Value>& inputs() const;
  const std::vector<Value>& results() const;

  // `tensors` are the inputs and then the results, which are dense. `arena` has the graph's
  // arena_size, and starts on a multiple of 64.
  void operator()(std::span<const Tensor> tensors, std::span<std::byte> arena,
                  const Context& context = {}) const;

 private:
  class Replay;
  std::shared_ptr<Replay> replay_;
};

// A whole graph, with a function for each host step. It runs offers as operators. Threads may share
// it.
class LATENTOPS_API Program {
 public:
  // Memory on the graph's device.
  using Allocator = std::function<std::shared_ptr<std::byte>(size_t bytes)>;

  // `constants` are the inputs that are not of Stage::call, in order, and must outlive it. What was
  // folded is computed here, in memory from `allocate`, which a graph on the CPU may leave empty.
  Program(Graph graph, std::span<const Tensor> constants, const Context& context = {},
          const Allocator& allocate = {});

  size_t workspace_size() const;

  // `outputs` are dense, and overlap nothing. Intermediate values lie in context.workspace, which a
  // graph on the CPU may leave empty.
  void operator()(std::span<const Tensor> inputs, std::span<const Tensor> outputs,
                  const Context& context = {}) const;

 private:
  class Steps;
  std::shared_ptr<Steps> steps_;
};

}  // namespace latentops::graph
