#include "graph/values.h"
#include "latentops/graph_passes.h"

namespace latentops::graph {
namespace {

// A value as a permutation of one that is none.
struct Origin {
  Value value{};
  Dims axes{};  // empty if it is that value itself
};

// The families that a reshape needs dense.
std::vector<bool> reshaped_families(const Graph& graph, const Flow& flow) {
  std::vector<bool> reshaped(graph.values.size());
  for (const Node& node : graph.nodes) {
    if (node.kind == Kind::reshape) reshaped[flow.family(source_of(node))] = true;
  }
  return reshaped;
}

Dims composed(const Dims& first, Dims second) {
  for (int axis = 0; axis < first.rank(); ++axis)
    second[axis] = first[static_cast<int>(second[axis])];
  return second;
}

}  // namespace

void cancel_transposes(Graph& graph, const Options& /*options*/, Report& report) {
  const Flow flow(graph);
  const std::vector<bool> reshaped = reshaped_families(graph, flow);
  std::vector<Value> names(graph.values.size());
  std::vector<Origin> origins(names.size());
  for (size_t i = 0; i < names.size(); ++i) names[i] = origins[i].value = static_cast<Value>(i);

  std::vector<Node> nodes;
  for (Node& node : graph.nodes) {
    const bool is_permute = node.kind == Kind::permute;
    const Origin origin =
        is_permute || is_activation(node) ? origins[number_of(source_of(node))] : Origin{};
    rename(node, names);
    if (is_permute) {
      const Value result = node.results[0];
      const Dims axes = composed(origin.axes, axes_of(node));
      const bool is_identity = std::ranges::is_sorted(axes);
      report.transposes_cancelled += (origin.axes.rank() > 0 ? 1 : 0) + (is_identity ? 1 : 0);
      origins[number_of(result)] = {origin.value, is_identity ? Dims{} : axes};
      if (is_identity) names[number_of(result)] = origin.value;
      if (!is_identity) nodes.push_back(permutation(origin.value, axes, result));
    } else if (origin.axes.rank() > 0 && !flow.is_output(node.results[0]) &&
               !reshaped[flow.family(node.results[0])]) {
      // f(permute(x)) = permute(f(x))
      const Value inner = graph.add_value(TensorSpec(graph[origin.value].spec));
      const Value result = std::exchange(node.results[0], inner);
      node.operands[0] = origin.value;
      nodes.push_back(std::move(node));
      nodes.push_back(permutation(inner, origin.axes, result));
      origins[number_of(result)] = {inner, origin.axes};
    } else {
      nodes.push_back(std::move(node));
    }
  }
  graph.nodes = std::move(nodes);
  for (Value& output : graph.outputs) output = names[number_of(output)];
}

}  // namespace latentops::graph
