// Attention in float64, and the errors that each type is allowed.
#pragma once

#include <limits>
#include <vector>

#include "support.h"

namespace latentops::test {

inline constexpr double kInf = std::numeric_limits<double>::infinity();

using Values = std::vector<double>;

double dot(const Values& a, const Values& b);

// A sink for each head, from one that takes nothing to one that takes all. Half the calls get none.
Array random_sinks(int64_t heads, Random& random);
inline double sink_of(const Array& sinks, int64_t head) { return sinks ? sinks.get(head) : -kInf; }

// Gathers the expected results of a call, query by query.
class ExactAttention {
 public:
  // Takes the first `width` values of each row. A score of -infinity leaves its row out.
  void add(const Values& scores, const std::vector<const Values*>& rows, int64_t width,
           double sink = -kInf);

  // `lse` may be absent.
  testing::AssertionResult matches(const Array& out, const Array& lse) const;

 private:
  Values out_;
  Values lse_;
  Values spread_;  // for each value of out_, the sum of its terms' squares
};

}  // namespace latentops::test
