#include "graph/values.h"

namespace latentops::graph {

Flow::Flow(const Graph& graph) : uses_(graph.values.size()), families_(graph.values.size()) {
  find_families(graph);
  for (int at = 0; at < std::ssize(graph.nodes); ++at) {
    const Node& node = graph.nodes[at];
    for (const Value value : node.tensors()) {
      std::vector<int>& readers = uses_[number_of(value)].readers;
      if (readers.empty() || readers.back() != at) readers.push_back(at);
      families_[family(value)].last_use = at;
      families_[family(value)].escapes |= node.has_effects;
    }
    for (const Value value : node.written) families_[family(value)].is_written = true;
    for (const Value value : node.results) {
      uses_[number_of(value)].producer = at;
      families_[family(value)].last_use = at;
    }
  }
  for (const Value value : graph.inputs)
    families_[family(value)].is_callers |=
        graph.inputs_may_overlap && graph[value].stage == Stage::call;
  for (const Value value : graph.outputs)
    uses_[number_of(value)].is_output = families_[family(value)].escapes = true;
}

// Union and find. A family is named by its lowest value.
void Flow::find_families(const Graph& graph) {
  for (size_t value = 0; value < uses_.size(); ++value) uses_[value].family = value;
  const auto find = [&](size_t value) {
    while (uses_[value].family != value)
      value = uses_[value].family = uses_[uses_[value].family].family;
    return value;
  };
  const auto join = [&](Value one, Value other) {
    const size_t a = find(number_of(one));
    const size_t b = find(number_of(other));
    uses_[std::max(a, b)].family = std::min(a, b);
  };
  for (const Node& node : graph.nodes) {
    if (node.viewed.empty() || node.results.empty()) continue;
    for (const Value viewed : node.viewed) join(viewed, node.results[0]);
    for (const Value result : node.results) join(result, node.results[0]);
  }
  for (Use& use : uses_) use.family = uses_[use.family].family;
}

bool Flow::may_share(Value a, Value b) const { return alias_class(a) == alias_class(b); }

// The caller's inputs may all overlap each other, so their families make one class.
size_t Flow::alias_class(Value value) const {
  return families_[family(value)].is_callers ? families_.size() : family(value);
}

}  // namespace latentops::graph
