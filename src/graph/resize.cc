// One graph for many sizes.
#include "graph/values.h"
#include "latentops/graph_passes.h"

namespace latentops::graph {
namespace {

// Gives the node's results the shapes that follow from its operands.
void infer_shapes(Graph& graph, const Node& node) {
  if (node.op != nullptr) {
    const std::vector<TensorSpec> specs = graph.describe(*node.op, node.operands).second;
    for (size_t i = 0; i < specs.size(); ++i) graph[node.results.at(i)].spec = specs[i];
  } else if (node.is_view()) {
    const Tensor source = dense_tensor(graph, source_of(node));
    graph[node.results[0]].spec.shape = view_of(graph, node, source).shape;
  }
}

}  // namespace

Graph resized(const Graph& graph, const Shapes& shapes, const Options& options) {
  Graph changed = graph;
  for (const auto& [value, shape] : shapes) {
    Dims& old = changed[value].spec.shape;
    if (shape.rank() != old.rank())
      refuse(ErrorKind::value, "[graph] shapes", text("the rank of ", old), text(shape));
    old = shape;
    check_size(changed[value].spec);
  }
  RunStrides strides(changed);
  for (const Node& node : changed.nodes) {
    infer_shapes(changed, node);
    if (node.run >= 0 && !strides.add(node))
      refuse(ErrorKind::value, "[graph] shapes", "sizes at which a run's reshapes are views",
             text(changed[node.results[0]].spec.shape));
  }
  if (!changed.is_planned) return changed;
  for (Graph::ValueInfo& value : changed.values) value.offset = -1;
  changed.arena_size = 0;
  Report unused;
  reuse_memory(changed, options, unused);
  return changed;
}

}  // namespace latentops::graph
