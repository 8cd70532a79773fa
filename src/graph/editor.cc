#include "graph/editor.h"

#include "graph/values.h"

namespace latentops::graph {

template <class Key>
const Positions& Editor::entry_of(const std::map<Key, Positions>& index, const Key& key) const {
  const auto found = index.find(key);
  return found == index.end() ? none_ : found->second;
}

Editor::Editor(Graph& graph)
    : graph_(graph),
      flow_(graph),
      producers_(graph.values.size(), -1),
      readers_(graph.values.size()),
      named_readers_(graph.values.size()) {
  for (int at = 0; at < std::ssize(graph.nodes); ++at) add(at);
}

int Editor::producer(Value value) const { return producers_[number_of(value)]; }

const Positions& Editor::readers(Value value) const { return readers_[number_of(value)]; }

const Positions& Editor::readers(Value value, const std::string& name) const {
  return entry_of(named_readers_[number_of(value)], name);
}

const Positions& Editor::named(const std::string& name) const { return entry_of(named_, name); }

const Positions& Editor::writers_of_memory(Value value) const {
  return entry_of(writers_, flow_.alias_class(value));
}

const Positions& Editor::users_of_memory(Value value) const {
  return entry_of(users_, flow_.alias_class(value));
}

void Editor::replace(const std::vector<int>& positions, int place, Node node) {
  for (const int at : positions) {
    for (Positions* index : indices_of(graph_.nodes[at])) index->erase(at);
    graph_.nodes[at] = {};
  }
  graph_.nodes[place] = std::move(node);
  add(place);
}

void Editor::finish() {
  std::erase_if(graph_.nodes, [](const Node& node) {
    return node.operands.empty() && node.results.empty() && !node.has_effects;
  });
}

void Editor::add(int at) {
  for (Positions* index : indices_of(graph_.nodes[at])) index->insert(at);
  for (const Value value : graph_.nodes[at].results) producers_[number_of(value)] = at;
}

// Every index that lists the node.
std::vector<Positions*> Editor::indices_of(const Node& node) {
  std::vector<Positions*> indices{&named_[node.name]};
  for (const Value value : node.tensors()) {
    indices.push_back(&readers_[number_of(value)]);
    indices.push_back(&named_readers_[number_of(value)][node.name]);
  }
  if (node.is_view() || !node.reads_data) return indices;
  for (const Value value : node.tensors()) indices.push_back(&users_[flow_.alias_class(value)]);
  for (const Value value : node.written) indices.push_back(&writers_[flow_.alias_class(value)]);
  return indices;
}

}  // namespace latentops::graph
