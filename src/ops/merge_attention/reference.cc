#include "core/elements.h"
#include "ops/merge_attention/op.h"

namespace latentops::ops::merge_attention {

void reference(const Args& args) {
  const int64_t rows = args.lse.elements();
  for (int64_t row = 0; row < rows; ++row) {
    Row shares(args.outs.shape[0]);
    for (int64_t part = 0; part < std::ssize(shares); ++part)
      shares[part] = read_value(args.lses, part * rows + row);
    write_value(args.lse, row, to_shares(shares, Sinks::of(args.sinks), row % args.lse.shape[1]));
    Row out(args.outs.shape[3]);
    for (int64_t part = 0; part < std::ssize(shares); ++part) {
      if (shares[part] == 0) continue;
      const Row values = read_row(args.outs, part * rows + row);
      for (size_t d = 0; d < out.size(); ++d) out[d] += shares[part] * values[d];
    }
    write_row(args.out, row, out);
  }
}

}  // namespace latentops::ops::merge_attention
