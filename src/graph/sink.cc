#include "graph/values.h"
#include "latentops/graph_passes.h"

namespace latentops::graph {

// A run holds operators, and views of their results. Any other node moves ahead of the run if it
// can, and otherwise ends it. So does an operator that reads by another name what the run has
// written, as a host may hand the run a copy of what it only reads.
void sink(Graph& graph, const Options& /*options*/, Report& /*report*/) {
  const Flow flow(graph);
  std::vector<int> run_of(graph.values.size(), -1);
  RunStrides strides(graph);
  std::vector<Node> nodes;
  std::vector<Node> open;
  int run = 0;
  // The last run that has written each value, each alias class, and anything.
  std::vector<int> value_written_in(graph.values.size(), -1);
  std::vector<int> class_written_in(graph.values.size() + 1, -1);
  int written_in = -1;
  const auto close = [&] {
    std::ranges::move(open, std::back_inserter(nodes));
    open.clear();
    ++run;
  };
  for (Node& node : graph.nodes) {
    const bool follows = std::ranges::any_of(
        node.tensors(), [&](Value value) { return run_of[number_of(value)] == run; });
    const bool joins =
        node.kind == Kind::operation || (node.is_view() && follows && strides.add(node));
    if (joins && node.stage == Stage::call) {
      const auto is_stale = [&](Value value) {
        return run_of[number_of(value)] != run && value_written_in[number_of(value)] != run &&
               class_written_in[flow.alias_class(value)] == run;
      };
      if (!node.is_view() && std::ranges::any_of(node.tensors(), is_stale)) close();
      node.run = run;
      for (const Value value : node.written)
        written_in = value_written_in[number_of(value)] =
            class_written_in[flow.alias_class(value)] = run;
      for (const Value value : node.results) run_of[number_of(value)] = run;
      open.push_back(std::move(node));
      continue;
    }
    // What reads data must not pass a write, and the host may copy for a reshape.
    const bool is_pure = node.written.empty() && !node.has_effects;
    const bool surely_views = node.is_view() && node.kind != Kind::reshape;
    const bool may_move_ahead = surely_views || (is_pure && written_in != run);
    if (follows || !may_move_ahead) close();
    node.run = -1;
    nodes.push_back(std::move(node));
  }
  close();
  graph.nodes = std::move(nodes);
}

}  // namespace latentops::graph
