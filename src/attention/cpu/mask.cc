#include "attention/cpu/mask.h"

#include <algorithm>

#include "attention/cpu/scorer.h"
#include "core/numbers.h"

namespace latentops::cpu {
namespace {

// Pages are sequences, and rows are queries. A row is read a tile at a time.
CachePart rows_of(const Tensor* mask) {
  if (mask == nullptr) return {};
  return {.layout = {.data = static_cast<std::byte*>(mask->data),
                     .page_stride = byte_stride(*mask, -4),
                     .row_stride = byte_stride(*mask, -2),
                     .head_stride = byte_stride(*mask, -3),
                     .chunk_stride = byte_stride(*mask, -1),
                     .chunk_bytes = size_of(mask->dtype)},
          .type = mask->dtype,
          .width = kTileKeys};
}

}  // namespace

MaskTile::MaskTile(const Tensor* mask, int block, Arena& arena)
    : part_(rows_of(mask)),
      reader_(part_, block + kMaxLanes, arena),
      rows_(arena.take<float>(mask != nullptr ? round_up(block, kMaxLanes) * kPitch : 0)),
      panel_(arena.take<float>(mask != nullptr ? kPitch * kMaxPanel : 0)) {}

bool MaskTile::load(const Task& task, int64_t group, const KeyTile& tile) {
  const CacheLayout layout = part_.layout.from_byte(tile.first * size_of(part_.type));
  const auto padded = static_cast<int>(round_up(task.rows, kMaxLanes));
  for_each_row(task, group, 0, task.rows, [&](int r, int64_t query, int64_t head) {
    reader_.point(r, layout.row(task.sequence, query, head));
  });
  for (int r = task.rows; r < padded; ++r) reader_.point(r, nullptr);
  reader_.decode(padded, tile.count, rows_, kPitch * kWordBytes);

  // Masks are mostly causal, so the last row tends to settle this.
  const int count = tile.count;
  uint8_t* const seen = seen_.data();
  std::fill_n(seen, count, 0);
  all_seen_ = false;
  for (int r = task.rows - 1; r >= 0 && !all_seen_; --r) {
    const float* const row = rows_ + r * kPitch;
    for (int key = 0; key < count; ++key) seen[key] |= row[key] != -kInfinity ? 1 : 0;
    all_seen_ = std::find(seen, seen + count, 0) == seen + count;
  }
  return std::find(seen, seen + count, 1) != seen + count;
}

const float* MaskTile::terms(const TileKernels& kernels, int first_row, int width,
                             int count) const {
  kernels.transpose(rows_ + first_row * kPitch, kPitch, width, count, panel_, width);
  return panel_;
}

}  // namespace latentops::cpu
