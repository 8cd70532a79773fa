#include "ops/rope/op.h"

namespace latentops::ops::rope {
namespace {

// The values of cos or sin that turn a row of x.
Row angles_of_row(const Args& args, const Tensor& angles, int64_t row) {
  if (!args.positions) return read_row(broadcast_rows(angles, args.x), row);
  return read_row(angles, read_index(broadcast_rows(positions_as_rows(args), args.x), row));
}

}  // namespace

Row rotated(const Row& x, const Row& cos, const Row& sin, RopeStyle style, int64_t group) {
  Row out = x;
  for (int64_t first = 0; first < std::ssize(cos); first += group) {
    for (int64_t i = 0; i < group / 2; ++i) {
      const auto [a, b, p, q] = pair_of(style, first, i, group / 2);
      out[p] = x[a] * cos[p] - x[b] * sin[p];
      out[q] = x[b] * cos[q] + x[a] * sin[q];
    }
  }
  return out;
}

void reference(const Args& args) {
  for (int64_t row = 0; row < row_count(args.x); ++row) {
    write_row(args.out, row,
              rotated(read_row(args.x, row), angles_of_row(args, args.cos, row),
                      angles_of_row(args, args.sin, row), args.rope, args.x.shape[-1]));
  }
}

void backward_reference(const Args& args, const Args& grad) {
  const int64_t width = args.x.shape[-1];
  for (int64_t row = 0; grad.x && row < row_count(args.x); ++row) {
    const Row cos = angles_of_row(args, args.cos, row);
    const Row sin = angles_of_row(args, args.sin, row);
    Row for_x(width);
    for (int64_t i = 0, at = row * width; i < width / 2; ++i) {
      const auto [a, b, p, q] = pair_of(args.rope, 0, i, width / 2);
      const double at_p = read_value(grad.out, at + p);
      const double at_q = read_value(grad.out, at + q);
      for_x[a] = at_p * cos[p] + at_q * sin[q];
      for_x[b] = at_q * cos[q] - at_p * sin[p];
    }
    write_row(grad.x, row, for_x);
  }
  for (const AngleGradient& job : angle_gradients(args, grad)) {
    const Row by_cos(width, job.is_sin ? 0 : 1);
    const Row by_sin(width, job.is_sin ? 1 : 0);
    std::vector<Row> sums(row_count(job.out), Row(width));
    for (int64_t from = 0; from < row_count(job.x); ++from) {
      const int64_t run = from / job.repeats;
      Row& sum = sums[job.positions ? read_index(job.positions, run) : run];
      const Row term = rotated(read_row(job.x, from), by_cos, by_sin, args.rope, width);
      for (int64_t d = 0; d < width; ++d)
        sum[d] += term[d] * read_value(job.grad, from * width + d);
    }
    for (int64_t row = 0; row < std::ssize(sums); ++row) write_row(job.out, row, sums[row]);
  }
}

}  // namespace latentops::ops::rope
