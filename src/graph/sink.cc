#include "graph/values.h"
#include "latentops/graph_passes.h"

namespace latentops::graph {

// A run holds operators, and views of their results. Other views move ahead of it, and any other
// node ends it. So does an operator that reads by another name what the run has written, as a host
// may hand the run a copy of what it only reads.
void sink(Graph& graph, const Options& /*options*/, Report& /*report*/) {
  const Flow flow(graph);
  std::vector<int> run_of(graph.values.size(), -1);
  std::vector<Node> nodes;
  std::vector<Node> open;
  int run = 0;
  std::vector<Value> written;
  const auto close = [&] {
    std::ranges::move(open, std::back_inserter(nodes));
    open.clear();
    written.clear();
    ++run;
  };
  for (Node& node : graph.nodes) {
    const bool follows = std::ranges::any_of(
        node.tensors(), [&](Value value) { return run_of[number_of(value)] == run; });
    const bool joins = node.kind == Kind::operation || (node.is_view() && follows);
    if (joins && node.stage == Stage::call) {
      const auto is_stale = [&](Value value) {
        return run_of[number_of(value)] != run && !contains(written, value) &&
               std::ranges::any_of(written,
                                   [&](Value each) { return flow.may_share(each, value); });
      };
      if (!node.is_view() && std::ranges::any_of(node.tensors(), is_stale)) close();
      node.run = run;
      written.insert(written.end(), node.written.begin(), node.written.end());
      for (const Value value : node.results) run_of[number_of(value)] = run;
      open.push_back(std::move(node));
      continue;
    }
    // The host's view may be a copy, which must not pass a write.
    const bool is_hosts_view = !node.viewed.empty() && node.written.empty() && !node.has_effects;
    if (follows || !(node.is_view() || (is_hosts_view && written.empty()))) close();
    node.run = -1;
    nodes.push_back(std::move(node));
  }
  close();
  graph.nodes = std::move(nodes);
}

}  // namespace latentops::graph
