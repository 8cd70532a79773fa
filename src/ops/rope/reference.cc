#include "ops/rope/op.h"

namespace latentops::ops::rope {

Row rotated(const Row& x, const Row& cos, const Row& sin, RopeStyle style, int64_t group) {
  const bool reads_pairs = style != RopeStyle::halves;
  const bool writes_pairs = style == RopeStyle::pairs;
  const int64_t half = group / 2;
  Row out = x;
  for (int64_t first = 0; first < std::ssize(cos); first += group) {
    for (int64_t i = 0; i < half; ++i) {
      const double a = x[first + (reads_pairs ? 2 * i : i)];
      const double b = x[first + (reads_pairs ? 2 * i + 1 : half + i)];
      const int64_t p = first + (writes_pairs ? 2 * i : i);
      const int64_t q = first + (writes_pairs ? 2 * i + 1 : half + i);
      out[p] = a * cos[p] - b * sin[p];
      out[q] = b * cos[q] + a * sin[q];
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

}  // namespace latentops::ops::rope
