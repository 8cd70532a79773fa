#include "cache/reference.h"
#include "cache/latent_cache.h"
#include "ops/cache_copy/op.h"

namespace latentops::ops::cache_copy {
namespace {

void copy_part(const RowSource& source, int64_t from, const RowSource& target, int64_t to,
               Reorder reorder) {
  if (reorder == Reorder::none && from >= 0 && encode_alike(source, target)) {
    return copy_stored(source, from, target, to);
  }
  const Row read = read_slot(source, from);
  Row row = read;
  const size_t half = row.size() / 2;
  for (size_t d = 0; d < row.size(); ++d) {
    if (reorder == Reorder::pairs_to_halves) row[d / 2 + d % 2 * half] = read[d];
    if (reorder == Reorder::halves_to_pairs) row[d] = read[d / 2 + d % 2 * half];
  }
  write_slot(target, to, row);
}

}  // namespace

void reference(const Args& args) {
  const CacheParts source = parts_of(args.source);
  const CacheParts target = parts_of(args.target);
  for (int64_t token = 0; token < args.source_slots.shape[0]; ++token) {
    const int64_t from = read_index(args.source_slots, token);
    const int64_t to = read_index(args.target_slots, token);
    if (to < 0) continue;
    copy_part(source.latent, from, target.latent, to, Reorder::none);
    copy_part(source.rope, from, target.rope, to, args.reorder);
  }
}

}  // namespace latentops::ops::cache_copy
