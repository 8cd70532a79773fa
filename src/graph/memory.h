#pragma once

#include <cstddef>
#include <vector>

#include "latentops/graph.h"

namespace latentops::graph {

// From the node that makes a value to the last that uses it or a view of it.
struct Lifetime {
  Value value;
  size_t bytes;
  int first;
  int last;
};

// Of the values that we allocate at each call, and that do not outlive it.
std::vector<Lifetime> intermediate_values(const Graph& graph);

}  // namespace latentops::graph
