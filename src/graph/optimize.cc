// The passes in turn, and the count of what they have done.
#include "graph/memory.h"
#include "graph/values.h"
#include "latentops/graph_passes.h"
#include "latentops/graph_program.h"

namespace latentops::graph {
namespace {

void drop_unused(Graph& graph) {
  std::vector<bool> is_used(graph.values.size());
  for (const Value value : graph.outputs) is_used[number_of(value)] = true;
  std::vector<Node> kept;
  std::ranges::reverse(graph.nodes);
  for (Node& node : graph.nodes) {
    if (!node.has_effects && node.written.empty() &&
        std::ranges::none_of(node.results, [&](Value value) { return is_used[number_of(value)]; }))
      continue;
    for (const Value value : node.tensors()) is_used[number_of(value)] = true;
    kept.push_back(std::move(node));
  }
  std::ranges::reverse(kept);
  graph.nodes = std::move(kept);
}

}  // namespace

void count(const Graph& graph, Report& report) {
  report.replaced.clear();
  report.folded = report.operators = report.native_calls = 0;
  report.bytes_before = 0;
  size_t run_end = 0;
  for (size_t at = 0; at < graph.nodes.size(); ++at) {
    const Node& node = graph.nodes[at];
    if (node.is_replacement) ++report.replaced[node.name];
    if (node.stage != Stage::call && !node.is_view()) ++report.folded;
    if (node.stage != Stage::call || node.kind != Kind::operation) continue;
    ++report.operators;
    if (at < run_end) continue;
    ++report.native_calls;
    run_end = end_of_run(graph, at);
  }
  report.bytes_after = graph.arena_size;
  for (const Lifetime& life : intermediate_values(graph)) {
    report.bytes_before += life.bytes;
    if (graph[life.value].offset < 0) report.bytes_after += life.bytes;
  }
}

std::vector<Pass> standard_passes() {
  return {{"cancel_transposes", cancel_transposes},
          {"fuse", fuse},
          {"choose", choose},
          {"fold", fold},
          {"sink", sink},
          {"reuse_memory", reuse_memory}};
}

Report optimize(Graph& graph, const Options& options, const std::vector<Pass>& passes) {
  Graph changed = graph;
  Report report;
  changed.validate();
  for (const Pass& pass : passes) {
    if (changed.is_planned || !pass.run)
      refuse(ErrorKind::value, "[optimize] passes",
             pass.run ? "none after reuse_memory" : "a function for each", in_quotes(pass.name));
    drop_unused(changed);
    // A pass may move what an earlier one has folded or sunk, so those decisions are made again.
    const bool was_folded = std::ranges::any_of(
        changed.nodes, [](const Node& node) { return node.stage != Stage::call; });
    const bool was_sunk =
        std::ranges::any_of(changed.nodes, [](const Node& node) { return node.run >= 0; });
    pass.run(changed, options, report);
    changed.validate();
    if (changed.is_planned) continue;
    drop_unused(changed);
    if (was_folded) fold(changed, options, report);
    if (was_sunk) sink(changed, options, report);
  }
  count(changed, report);
  graph = std::move(changed);
  return report;
}

}  // namespace latentops::graph
