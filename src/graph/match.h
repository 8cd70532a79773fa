// Finds the steps of a pattern among a graph's nodes.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/pattern.h"
#include "graph/editor.h"

namespace latentops::graph {

struct Match {
  std::vector<int> nodes;       // in the order in which they were found
  std::vector<size_t> missing;  // the steps that have no node; the one to look for next is first
  std::map<std::string, Operand> names;
};

class Matcher {
 public:
  Matcher(const Editor& editor, const std::vector<PatternStep>& steps)
      : editor_(editor), steps_(steps) {}

  // The nodes that have the name of the first step.
  std::vector<int> starts() const;
  // The whole matches whose first step is this node. If there is none, the longest part of one.
  std::vector<Match> from(int node);

 private:
  void extend(const Match& match, int at);
  std::vector<int> choose_next_step(Match& match) const;
  std::vector<int> candidates(const Match& match, const PatternStep& step) const;

  const Editor& editor_;
  const std::vector<PatternStep>& steps_;
  std::vector<Match> best_;
  int tries_left_ = 0;
};

}  // namespace latentops::graph
