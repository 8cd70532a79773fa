// Asks an operator whether it wants a place in a graph.
#pragma once

#include <string>

#include "latentops/graph_passes.h"

namespace latentops::graph {

// Returns its reason to decline `node`, or nothing, and adds that to the graph's decisions.
// `producer` is the position of the node that makes the first operand, or -1.
std::string ask_operator(Graph& graph, const Node& node, int producer, const Options& options);

}  // namespace latentops::graph
