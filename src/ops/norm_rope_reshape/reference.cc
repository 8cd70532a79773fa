#include "norm/norm.h"
#include "ops/norm_rope_reshape/op.h"
#include "ops/rope/op.h"

namespace latentops::ops::norm_rope_reshape {

void reference(const Args& args) {
  const int64_t group = args.key_rope.shape[1] / (args.param.rotary_coeff / 2);
  for (int64_t token = 0; token < args.x.shape[0]; ++token) {
    const int64_t slot = read_index(args.slot_mapping, token);
    if (slot < 0) continue;
    Row row =
        reference_rms_norm(read_row(args.x, token), read_row(args.gamma, 0), args.param.epsilon);
    const Row key = rope::rotated(read_row(args.key_rope, token), read_row(args.cos, token),
                                  read_row(args.sin, token), RopeStyle::halves, group);
    row.insert(row.end(), key.begin(), key.end());
    write_row(args.key_cache, slot, row);
  }
}

}  // namespace latentops::ops::norm_rope_reshape
