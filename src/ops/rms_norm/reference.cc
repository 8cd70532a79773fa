#include <cmath>

#include "ops/rms_norm/op.h"

namespace latentops::ops::rms_norm {

namespace {

double rms_of(const Row& x, double epsilon) {
  double squares = 0;
  for (const double value : x) squares += value * value;
  return std::sqrt(squares / static_cast<double>(x.size()) + epsilon);
}

}  // namespace

Row normalised(const Row& x, const Row& gamma, double epsilon) {
  const double rms = rms_of(x, epsilon);
  Row y(x.size());
  for (size_t d = 0; d < x.size(); ++d) y[d] = x[d] / rms * gamma[d];
  return y;
}

void reference(const Args& args) {
  for (int64_t row = 0; row < row_count(args.x); ++row) {
    const Row y = normalised(read_row(args.x, row), read_row(args.gamma, 0), args.epsilon);
    write_row(args.out, row, y);
  }
}

void backward_reference(const Args& args, const Args& grad) {
  const Row gamma = read_row(args.gamma, 0);
  Row for_gamma(gamma.size());
  for (int64_t row = 0; row < row_count(args.x); ++row) {
    const Row x = read_row(args.x, row);
    Row g = read_row(grad.out, row);
    const double rms = rms_of(x, args.epsilon);
    double along = 0;
    for (size_t d = 0; d < x.size(); ++d) {
      for_gamma[d] += g[d] * x[d] / rms;
      along += g[d] * gamma[d] * x[d] / rms / static_cast<double>(x.size());
    }
    for (size_t d = 0; d < x.size(); ++d) g[d] = (g[d] * gamma[d] - x[d] / rms * along) / rms;
    if (grad.x) write_row(grad.x, row, g);
  }
  if (grad.gamma) write_row(grad.gamma, 0, for_gamma);
}

}  // namespace latentops::ops::rms_norm
