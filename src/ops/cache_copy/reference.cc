#include "cache/reference.h"
#include "cache/latent_cache.h"
#include "cache/row_copy.h"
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

// The target may be the source, so every row is set aside before any is written.
void reference(const Args& args) {
  const RowCopy copy{
      .source = parts_of(args.source), .source_slots = &args.source_slots, .is_in_place = true};
  std::vector<std::byte> memory(spare_bytes(copy));
  Arena arena(memory);
  const CacheParts spare = by_way_of(arena, copy).first.target;
  const CacheParts target = parts_of(args.target);
  const int64_t tokens = args.source_slots.shape[0];
  for (int64_t token = 0; token < tokens; ++token) {
    const int64_t from = read_index(args.source_slots, token);
    if (from < 0) continue;
    copy_stored(copy.source.latent, from, spare.latent, token);
    copy_stored(copy.source.rope, from, spare.rope, token);
  }
  for (int64_t token = 0; token < tokens; ++token) {
    const int64_t from = read_index(args.source_slots, token) < 0 ? -1 : token;
    const int64_t to = read_index(args.target_slots, token);
    if (to < 0) continue;
    copy_part(spare.latent, from, target.latent, to, Reorder::none);
    copy_part(spare.rope, from, target.rope, to, args.reorder);
  }
}

}  // namespace latentops::ops::cache_copy
