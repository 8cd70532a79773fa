// Gradients by central differences of a float64 definition.
#pragma once

#include <algorithm>
#include <cmath>

#include "support.h"

namespace latentops::test {

using Values = std::vector<double>;

inline Values values_of(const Array& array) {
  Values values(array ? array.elements() : 0);
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = array.get(i);
  return values;
}

inline Values part_of(const Values& all, int64_t row, int64_t width) {
  return {all.begin() + row * width, all.begin() + (row + 1) * width};
}

// Of a row with row `number` of the weights.
inline double dot(const ExactRow& row, const Values& weights, int64_t number) {
  double sum = 0;
  for (size_t d = 0; d < row.size(); ++d) sum += row[d].value * weights[number * row.size() + d];
  return sum;
}

// `loss` is a function of all the inputs' values. Each gradient that is there must be its slope.
inline void expect_slopes(const std::vector<Array>& inputs, const std::vector<Array>& gradients,
                          const std::function<double(const std::vector<Values>&)>& loss) {
  std::vector<Values> at(inputs.size());
  std::ranges::transform(inputs, at.begin(), values_of);
  for (size_t input = 0; input < inputs.size(); ++input) {
    if (!gradients[input]) continue;
    std::vector<int64_t> written;
    for (int64_t i = 0; i < inputs[input].elements(); written.push_back(i++)) {
      const auto loss_after = [&](double step) {
        at[input][i] = inputs[input].get(i) + step;
        return loss(at);
      };
      const double slope = (loss_after(1e-6) - loss_after(-1e-6)) / 2e-6;
      at[input][i] = inputs[input].get(i);
      ASSERT_TRUE(is_close(gradients[input], i, {slope, 1 + std::abs(slope)})) << "input " << input;
    }
    EXPECT_TRUE(gradients[input].only_wrote(written));
  }
}

// Room for an input's gradient, or now and then none.
inline Array maybe_gradient_of(const Array& input, Random& random) {
  if (!input || random.one_in(4)) return {};
  return {input.dtype, input.shape, random.pick({Spacing::dense, Spacing::gaps}), random};
}

}  // namespace latentops::test
