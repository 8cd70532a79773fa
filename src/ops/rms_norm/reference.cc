#include <cmath>

#include "ops/rms_norm/op.h"

namespace latentops::ops::rms_norm {

Row normalised(const Row& x, const Row& gamma, double epsilon) {
  double squares = 0;
  for (const double value : x) squares += value * value;
  const double rms = std::sqrt(squares / static_cast<double>(x.size()) + epsilon);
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

}  // namespace latentops::ops::rms_norm
