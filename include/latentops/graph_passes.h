// The graph optimiser: a list of passes, which callers may add to or reorder.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "latentops/graph.h"

namespace latentops::graph {

struct Options {
  // Claims every offer, even where the host is faster.
  bool force = false;
  // The host compiles its part, so it fuses activations itself, and owns the values that it reads.
  bool host_compiles = false;
};

struct NearMiss {
  std::string op;
  std::string where;
  std::string reason;

  bool operator==(const NearMiss&) const = default;
};

struct Report {
  std::map<std::string, int> replaced;  // by the name of the operator that now runs
  std::vector<NearMiss> near_misses;
  int transposes_cancelled = 0;
  int folded = 0;
  // At each call.
  int operators = 0;
  int native_calls = 0;
  // Of the intermediate values that we allocate: each on its own, and as planned.
  size_t bytes_before = 0;
  size_t bytes_after = 0;
};

struct Pass {
  std::string name;
  std::function<void(Graph& graph, const Options& options, Report& report)> run;
};

// Merges transposes, moving them past activations so that they meet.
LATENTOPS_API void cancel_transposes(Graph& graph, const Options& options, Report& report);
// Applies the patterns of every registered operator.
LATENTOPS_API void fuse(Graph& graph, const Options& options, Report& report);
// Claims the offers that our kernels run faster, by their shapes.
LATENTOPS_API void choose(Graph& graph, const Options& options, Report& report);
// Gives each node the earliest stage that it can run at, and packs weights there.
LATENTOPS_API void fold(Graph& graph, const Options& options, Report& report);
// Joins neighbouring operators into runs.
LATENTOPS_API void sink(Graph& graph, const Options& options, Report& report);
// Gives intermediate values their places in one arena. No pass may follow it.
LATENTOPS_API void reuse_memory(Graph& graph, const Options& options, Report& report);

// Those six, in that order.
LATENTOPS_API std::vector<Pass> standard_passes();

// After each pass it validates the graph and drops what is unused. If it throws, `graph` is as it
// was.
LATENTOPS_API Report optimize(Graph& graph, const Options& options = {},
                              const std::vector<Pass>& passes = standard_passes());

LATENTOPS_API std::string to_text(const Report& report);
LATENTOPS_API std::string to_graphviz(const Graph& graph);

}  // namespace latentops::graph
