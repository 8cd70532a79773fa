// The graph optimiser: a list of passes, which callers may add to or reorder.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "latentops/graph.h"

namespace latentops::graph {

struct Options {
  // Claims every offer and every match of a pattern, even where the host is faster.
  bool force = false;
  // The host compiles its part, so it fuses activations itself, and owns the values that it reads.
  bool host_compiles = false;
  // The names of operators that get no work of the host's, even with `force`.
  std::vector<std::string> excluded{};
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
// Applies the patterns of every registered operator, where it does not decline.
LATENTOPS_API void fuse(Graph& graph, const Options& options, Report& report);
// Claims the offers that their operators do not decline.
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

// Brings the report's counts and sizes up to date. `optimize` calls it.
LATENTOPS_API void count(const Graph& graph, Report& report);

using Shapes = std::vector<std::pair<Value, Dims>>;

// The same steps for other sizes. `shapes` has the new ones of inputs, and of the results of host
// steps and reshapes; the rest follow from those. An optimised graph gets a new layout of its
// arena. Throws Error if a step does not take the sizes.
LATENTOPS_API Graph resized(const Graph& graph, const Shapes& shapes, const Options& options = {});
// Whether the passes would claim the same steps at the graph's present sizes. If not, it still
// computes the same, but to optimise it anew may give a faster one.
LATENTOPS_API bool decisions_hold(const Graph& graph);

LATENTOPS_API std::string to_text(const Report& report);
LATENTOPS_API std::string to_graphviz(const Graph& graph);

}  // namespace latentops::graph
