#include "graph/values.h"
#include "latentops/graph_passes.h"
#include "ops/conv2d_3x3/op.h"

namespace latentops::graph {
namespace {

// What is written or handed out must be made anew for each call.
Stage earliest_stage(const Graph& graph, const Flow& flow, const Node& node) {
  Stage stage = node.has_effects ? Stage::call : Stage::weights;
  for (const Value value : node.tensors())
    stage = flow.is_written(value) ? Stage::call : std::max(stage, graph[value].stage);
  for (const Value value : node.results) {
    if (flow.is_written(value) || flow.escapes(value)) stage = Stage::call;
  }
  return stage;
}

bool has_weights_to_pack(const Graph& graph, const Flow& flow, const Node& node) {
  if (node.kind != Kind::operation || node.name != "conv2d_3x3") return false;
  const Value weight = std::get<Value>(node.operands[1]);
  const Call call = call_of(graph, *node.op, node.operands);
  return graph[weight].spec.shape.rank() == 4 && graph[weight].stage < node.stage &&
         !flow.is_written(weight) &&
         ops::conv2d_3x3::repays_packing(*static_cast<const Conv2d3x3Args*>(call.args()));
}

Node packing_for(Graph& graph, Node& convolution) {
  const Value weight = std::get<Value>(convolution.operands[1]);
  auto [pack, specs] = graph.describe(find_operator("pack_conv2d_3x3"), {weight});
  pack.results = {graph.add_value(specs[0])};
  pack.stage = graph[pack.results[0]].stage = graph[weight].stage;
  pack.label = convolution.label;
  convolution.operands[1] = pack.results[0];
  return pack;
}

}  // namespace

void fold(Graph& graph, const Options& /*options*/, Report& /*report*/) {
  const Flow flow(graph);
  std::vector<Node> nodes;
  for (Node& node : graph.nodes) {
    node.stage = earliest_stage(graph, flow, node);
    for (const Value value : node.results) graph[value].stage = node.stage;
    if (has_weights_to_pack(graph, flow, node)) nodes.push_back(packing_for(graph, node));
    if (node.stage != Stage::call) node.run = -1;
    nodes.push_back(std::move(node));
  }
  std::ranges::stable_sort(nodes, {}, &Node::stage);
  graph.nodes = std::move(nodes);
}

}  // namespace latentops::graph
