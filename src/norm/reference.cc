#include <cmath>

#include "core/interrupt.h"
#include "norm/norm.h"

namespace latentops {
namespace {

// One set's values, normalised.
class Set {
 public:
  Set(const Norm& norm, const NormSets& sets, int64_t number, const Tensor& x,
      const Tensor& residual)
      : norm_(norm), sets_(sets), number_(number), values(sets.size()) {
    InterruptCheck()();
    const auto size = static_cast<double>(sets.size());
    for (int64_t i = 0; i < sets.size(); ++i)
      values[i] = read_value(x, position(i)) + (residual ? read_value(residual, position(i)) : 0);
    // Measured from its first value, a constant set is exact zeros, whatever its size.
    const double pivot = norm.centres ? values[0] : 0;
    for (double& value : values) value -= pivot;
    // The second turn takes away the first one's rounding error.
    for (int turn = 0; norm.centres && turn < 2; ++turn) {
      double mean = 0;
      for (const double value : values) mean += value / size;
      for (double& value : values) value -= mean;
    }
    double variance = 0;
    for (const double value : values) variance += value * value / size;
    deviation = std::sqrt(variance + norm.epsilon);
    for (double& value : values) value /= deviation;
  }

  int64_t column(int64_t i) const { return number_ % sets_.groups * sets_.span + i % sets_.span; }
  int64_t position(int64_t i) const {
    return (number_ / sets_.groups * sets_.pixels + i / sets_.span) * sets_.width + column(i);
  }
  double weight(int64_t i) const { return norm_.weight ? read_value(norm_.weight, column(i)) : 1; }
  double before_activation(int64_t i) const {
    return values[i] * weight(i) + (norm_.bias ? read_value(norm_.bias, column(i)) : 0);
  }

 private:
  const Norm& norm_;
  const NormSets& sets_;
  int64_t number_;

 public:
  Row values;
  double deviation = 0;
};

}  // namespace

Row reference_rms_norm(const Row& x, const Row& gamma, double epsilon) {
  double squares = 0;
  for (const double value : x) squares += value * value;
  const double rms = std::sqrt(squares / static_cast<double>(x.size()) + epsilon);
  Row y(x.size());
  for (size_t d = 0; d < x.size(); ++d) y[d] = x[d] / rms * gamma[d];
  return y;
}

void reference_norm(const Norm& norm) {
  const NormSets sets(norm);
  for (int64_t number = 0; number < sets.count(); ++number) {
    const Set set(norm, sets, number, norm.x, norm.residual);
    for (int64_t i = 0; i < sets.size(); ++i)
      write_value(norm.out, set.position(i), activated(norm.activation, set.before_activation(i)));
  }
  for (int64_t i = 0; norm.sum && i < norm.x.elements(); ++i)
    write_value(norm.sum, i, read_value(norm.x, i) + read_value(norm.residual, i));
}

void reference_norm_gradient(const Norm& norm, const Norm& grad) {
  const NormSets sets(norm);
  const auto size = static_cast<double>(sets.size());
  Row for_weight(sets.width);
  Row for_bias(sets.width);
  for (int64_t number = 0; number < sets.count(); ++number) {
    const Set set(norm, sets, number, norm.saved(), {});
    Row pulls(sets.size());
    double mean = 0;
    double along = 0;
    for (int64_t i = 0; i < sets.size(); ++i) {
      const double g = read_value(grad.out, set.position(i)) *
                       slope_of(norm.activation, set.before_activation(i));
      for_weight[set.column(i)] += g * set.values[i];
      for_bias[set.column(i)] += g;
      pulls[i] = g * set.weight(i);
      mean += norm.centres ? pulls[i] / size : 0;
      along += pulls[i] * set.values[i] / size;
    }
    for (int64_t i = 0; i < sets.size(); ++i) {
      const double for_x = (pulls[i] - mean - set.values[i] * along) / set.deviation +
                           (grad.sum ? read_value(grad.sum, set.position(i)) : 0);
      if (grad.x) write_value(grad.x, set.position(i), for_x);
      if (grad.residual) write_value(grad.residual, set.position(i), for_x);
    }
  }
  if (grad.weight) write_row(grad.weight, 0, for_weight);
  if (grad.bias) write_row(grad.bias, 0, for_bias);
}

}  // namespace latentops
