// A graph whose nodes are being replaced, with indices that follow each replacement.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "latentops/graph.h"

namespace latentops::graph {

// Positions in a graph's nodes.
using Positions = std::set<int>;

// A Flow must be made again after each change, which costs as much as the whole graph. Here a
// change costs only as much as the nodes that it concerns. Nodes keep their positions until
// `finish`.
class Editor {
 public:
  explicit Editor(Graph& graph);

  const Graph& graph() const { return graph_; }
  // For outputs and families. It is the original graph's: a replacement shares no further memory.
  const Flow& flow() const { return flow_; }

  // -1 for an input.
  int producer(Value value) const;
  const Positions& readers(Value value) const;
  const Positions& readers(Value value, const std::string& name) const;
  const Positions& named(const std::string& name) const;
  // The nodes that write, and those that read or write, memory that the value may share.
  const Positions& writers_of_memory(Value value) const;
  const Positions& users_of_memory(Value value) const;

  // Removes the nodes at `positions`, and puts `node` at `place`, which is one of them.
  void replace(const std::vector<int>& positions, int place, Node node);
  // Closes the gaps that replacements have left. Nothing else may be called after it.
  void finish();

 private:
  using ByName = std::map<std::string, Positions>;

  template <class Key>
  const Positions& entry_of(const std::map<Key, Positions>& index, const Key& key) const;
  void add(int at);
  std::vector<Positions*> indices_of(const Node& node);

  Graph& graph_;
  Flow flow_;
  Positions none_;
  ByName named_;
  // By value.
  std::vector<int> producers_;
  std::vector<Positions> readers_;
  std::vector<ByName> named_readers_;
  // By alias class.
  std::map<size_t, Positions> writers_;
  std::map<size_t, Positions> users_;
};

}  // namespace latentops::graph
