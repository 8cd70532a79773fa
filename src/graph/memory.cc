// The memory planner: the largest value first, each in the smallest gap that holds it.
#include "graph/memory.h"

#include "core/overlap.h"
#include "graph/occupancy.h"
#include "graph/values.h"
#include "latentops/graph_passes.h"

namespace latentops::graph {

std::vector<Lifetime> intermediate_values(const Graph& graph) {
  const Flow flow(graph);
  std::vector<Lifetime> lives;
  for (int at = 0; at < std::ssize(graph.nodes); ++at) {
    const Node& node = graph.nodes[at];
    if (node.stage != Stage::call || !has_dense_results(node)) continue;
    for (const Value value : node.results) {
      if (!flow.escapes(value))
        lives.push_back({value, bytes_of(graph[value].spec), at, flow.last_use(value)});
    }
  }
  return lives;
}

void reuse_memory(Graph& graph, const Options& options, Report& /*report*/) {
  std::vector<Lifetime> lives = intermediate_values(graph);
  std::erase_if(lives, [&](const Lifetime& life) {
    const int run = graph.nodes[life.first].run;
    return options.host_compiles && (run < 0 || graph.nodes[life.last].run != run);
  });
  std::ranges::stable_sort(lives, std::greater{}, &Lifetime::bytes);
  graph.is_planned = true;
  Occupancy occupancy(graph.nodes.size());
  for (const Lifetime& life : lives) {
    const size_t offset = occupancy.best_gap(life);
    require(offset <= kMaxSpan, "[graph] values", "an arena of at most 2^56 bytes", "a larger one");
    occupancy.take(life, offset);
    graph[life.value].offset = static_cast<int64_t>(offset);
    graph.arena_size = std::max(graph.arena_size, offset + life.bytes);
  }
}

}  // namespace latentops::graph
