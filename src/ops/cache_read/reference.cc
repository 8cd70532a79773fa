#include "cache/reference.h"
#include "cache/latent_cache.h"
#include "ops/cache_read/op.h"

namespace latentops::ops::cache_read {

void reference(const Args& args) {
  const CacheParts parts = parts_of(args.cache);
  for (int64_t token = 0; token < args.slots.shape[0]; ++token) {
    const int64_t slot = read_index(args.slots, token);
    write_row(args.latent, token, read_slot(parts.latent, slot));
    write_row(args.rope, token, read_slot(parts.rope, slot));
  }
}

}  // namespace latentops::ops::cache_read
