#include "cache/reference.h"

#include <algorithm>

#include "cache/latent_cache.h"
#include "norm/norm.h"
#include "ops/cache_write/op.h"
#include "ops/rope/op.h"

namespace latentops::ops::cache_write {

void reference(const Args& args) {
  const CacheParts parts = parts_of(args.cache);
  for (int64_t token = 0; token < args.kv.shape[0]; ++token) {
    const int64_t slot = read_index(args.slots, token);
    if (slot < 0) continue;
    const Row kv = read_row(args.kv, token);
    Row latent(kv.begin(), kv.begin() + parts.latent.width);
    Row key(kv.begin() + parts.latent.width, kv.end());
    if (args.gamma) latent = reference_rms_norm(latent, read_row(args.gamma, 0), args.epsilon);
    if (args.cos) {
      const int64_t row = args.positions ? read_index(args.positions, token) : token;
      const int64_t width = args.cos.shape[1];
      Row& part = key.empty() ? latent : key;
      const Row end = rope::rotated({part.end() - width, part.end()}, read_row(args.cos, row),
                                    read_row(args.sin, row), args.rope, width);
      std::ranges::copy(end, part.end() - width);
    }
    write_slot(parts.latent, slot, latent);
    write_slot(parts.rope, slot, key);
  }
}

}  // namespace latentops::ops::cache_write
