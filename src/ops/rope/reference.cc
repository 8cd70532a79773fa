#include "ops/rope/op.h"

namespace latentops::ops::rope {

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
  const Tensor cos = broadcast_rows(args.cos, args.x);
  const Tensor sin = broadcast_rows(args.sin, args.x);
  for (int64_t row = 0; row < row_count(args.x); ++row) {
    write_row(args.out, row,
              rotated(read_row(args.x, row), read_row(cos, row), read_row(sin, row), args.rope,
                      args.x.shape[-1]));
  }
}

void backward_reference(const Args& args, const Args& grad) {
  const int64_t width = args.x.shape[-1];
  const Tensor cos = broadcast_rows(args.cos, args.x);
  const Tensor sin = broadcast_rows(args.sin, args.x);
  for (int64_t row = 0; grad.x && row < row_count(args.x); ++row) {
    Row for_x(width);
    for (int64_t i = 0, at = row * width; i < width / 2; ++i) {
      const auto [a, b, p, q] = pair_of(args.rope, 0, i, width / 2);
      const double at_p = read_value(grad.out, at + p);
      const double at_q = read_value(grad.out, at + q);
      for_x[a] = at_p * read_value(cos, at + p) + at_q * read_value(sin, at + q);
      for_x[b] = at_q * read_value(cos, at + q) - at_p * read_value(sin, at + p);
    }
    write_row(grad.x, row, for_x);
  }
  for (const AngleGradient& job : angle_gradients(args, grad)) {
    const Row by_cos(width, job.is_sin ? 0 : 1);
    const Row by_sin(width, job.is_sin ? 1 : 0);
    for (int64_t row = 0; row < row_count(job.out); ++row) {
      Row sum(width);
      for (int64_t from = row * job.repeats; from < (row + 1) * job.repeats; ++from) {
        const Row term = rotated(read_row(job.x, from), by_cos, by_sin, args.rope, width);
        for (int64_t d = 0; d < width; ++d)
          sum[d] += term[d] * read_value(job.grad, from * width + d);
      }
      write_row(job.out, row, sum);
    }
  }
}

}  // namespace latentops::ops::rope
