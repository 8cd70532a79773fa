// Finds the steps of a pattern among a graph's nodes.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/pattern.h"
#include "latentops/graph.h"

namespace latentops::graph {

struct Match {
  std::vector<int> nodes;  // one for each step, or for as many as were found
  std::map<std::string, Operand> names;
};

class Matcher {
 public:
  Matcher(const Graph& graph, const Flow& flow, const std::vector<PatternStep>& steps)
      : graph_(graph), flow_(flow), steps_(steps) {}

  // The whole matches whose first step is this node. If there is none, the longest part of one.
  std::vector<Match> from(int node);

 private:
  void extend(const Match& match, int at);
  std::vector<int> candidates(const Match& match) const;

  const Graph& graph_;
  const Flow& flow_;
  const std::vector<PatternStep>& steps_;
  std::vector<Match> best_;
  int tries_left_ = 0;
};

}  // namespace latentops::graph
