// Which bytes of an arena are taken, and while which nodes run.
#pragma once

#include <cstddef>
#include <map>
#include <vector>

#include "graph/memory.h"

namespace latentops::graph {

// A segment tree over the positions of the nodes. A lifetime splits into O(log n) segments, so
// placing a value does not look at the values that are dead by then or not yet made.
class Occupancy {
 public:
  explicit Occupancy(size_t nodes);

  // The start of the smallest gap that holds the value for all of its life, or else the end of
  // what is taken then.
  size_t best_gap(const Lifetime& life) const;
  void take(const Lifetime& life, size_t offset);

 private:
  using Ranges = std::map<size_t, size_t>;  // from begin to end; those that touch are merged

  struct Segment {
    Ranges always;     // of the values that have this among their lifetime's segments
    Ranges sometimes;  // of those, and of the values in the segments below it
  };

  struct Split {
    std::vector<size_t> inside;  // the segments that make up a lifetime
    std::vector<size_t> above;   // their ancestors
  };

  Split split(const Lifetime& life) const;

  size_t leaves_;
  std::vector<Segment> segments_;  // The root is 1, and the children of i are 2i and 2i + 1.
};

}  // namespace latentops::graph
