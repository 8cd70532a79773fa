// Each operator declares where the host is faster. Those rules read no clock, so a graph is planned
// the same way every time.
#include "graph/choose.h"

#include "graph/values.h"

namespace latentops::graph {
namespace {

std::string reason_for(const Graph& graph, const Decision& decision) {
  return decision.op->declines(call_of(graph, *decision.op, decision.operands).args(),
                               decision.site);
}

}  // namespace

std::string ask_operator(Graph& graph, const Node& node, int producer, const Options& options) {
  if (contains(options.excluded, node.name)) return "it is excluded";
  if (options.force || !node.op->declines) return {};
  const Kind before = producer < 0 ? Kind::host : graph.nodes[producer].kind;
  Decision decision{.op = node.op,
                    .operands = node.operands,
                    .site = {.follows_operator = before == Kind::operation,
                             .is_transposed = before == Kind::permute,
                             .host_compiles = options.host_compiles}};
  std::string reason = reason_for(graph, decision);
  decision.is_declined = !reason.empty();
  graph.decisions.push_back(std::move(decision));
  return reason;
}

bool decisions_hold(const Graph& graph) {
  return std::ranges::all_of(graph.decisions, [&](const Decision& decision) {
    return reason_for(graph, decision).empty() != decision.is_declined;
  });
}

void choose(Graph& graph, const Options& options, Report& report) {
  const Flow flow(graph);
  for (Node& node : graph.nodes) {
    if (node.kind != Kind::offer) continue;
    const std::string reason = ask_operator(graph, node, flow.producer(source_of(node)), options);
    if (reason.empty()) {
      node.kind = Kind::operation;
      node.is_replacement = true;
    } else {
      report.near_misses.push_back({node.name, node.label, reason});
    }
  }
}

}  // namespace latentops::graph
