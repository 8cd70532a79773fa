#include "attention/cpu/mask.h"

#include <algorithm>
#include <utility>

#include "latentops/numbers.h"

namespace latentops::cpu {
namespace {

// Pages are sequences, and rows are queries. A row is read a block at a time.
RowSource rows_of(const Tensor* mask) {
  if (mask == nullptr) return {};
  return {.layout = {.data = static_cast<std::byte*>(mask->data),
                     .page_stride = byte_stride(*mask, -4),
                     .row_stride = byte_stride(*mask, -2),
                     .head_stride = byte_stride(*mask, -3),
                     .chunk_stride = byte_stride(*mask, -1),
                     .chunk_bytes = size_of(mask->dtype)},
          .type = mask->dtype,
          .width = kMaxBlockKeys};
}

}  // namespace

MaskBlock::MaskBlock(const Tensor* mask, int most_rows, Arena& arena)
    : source_(rows_of(mask)),
      decoder_(source_, most_rows + gemm::kMaxLanes, arena),
      rows_(arena.take<float>(mask != nullptr ? round_up(most_rows, gemm::kMaxLanes) * kPitch : 0)),
      panel_(arena.take<float>(mask != nullptr ? kPitch * gemm::kMaxPanel : 0)) {}

void MaskBlock::load(const Task& task, int64_t group, const KeyBlock& block,
                     const KeyRange* visible) {
  const CacheLayout layout = source_.layout.from_byte(block.first * size_of(source_.type));
  count_ = block.count;
  first_key_ = block.first;
  visible_ = visible;
  rows_agree_ = layout.row_stride == 0 && (layout.head_stride == 0 || group * task.key_heads == 1);
  panel_width_ = 0;
  const int rows = rows_agree_ ? std::min(task.rows, gemm::kMaxPanel) : task.rows;
  const auto padded = static_cast<int>(round_up(rows, gemm::kMaxLanes));
  for_each_row(task, group, 0, rows, [&](int r, int64_t query, int64_t head) {
    decoder_.point(r, layout.row(task.sequence, query, head));
  });
  for (int r = rows; r < padded; ++r) decoder_.point(r, nullptr);
  decoder_.decode(padded, count_, rows_, kPitch * gemm::kWordBytes);
}

bool MaskBlock::find_seen(int first_row, int rows) {
  // Masks are mostly causal, so the last row tends to settle this.
  const int last = first_row + rows - 1;
  uint8_t* const seen = seen_.data();
  std::fill_n(seen, count_, 0);
  all_seen_ = false;
  for (int r = last; r >= (rows_agree_ ? last : first_row) && !all_seen_; --r) {
    const float* const row = rows_agree_ ? rows_ : rows_ + r * kPitch;
    // If all the rows share one row of the mask, scan the union of their windows: it is one range.
    const int64_t begin = visible_[rows_agree_ ? first_row : r].begin - first_key_;
    const int64_t end = std::min<int64_t>(count_, visible_[r].end - first_key_);
    for (int64_t key = std::max<int64_t>(begin, 0); key < end; ++key)
      seen[key] |= row[key] != -kInfinity ? 1 : 0;
    all_seen_ = std::find(seen, seen + count_, 0) == seen + count_;
  }
  return std::find(seen, seen + count_, 1) != seen + count_;
}

const float* MaskBlock::terms(int first_row, int width) {
  if (rows_agree_ && std::exchange(panel_width_, width) == width) return panel_;
  kernels_->transpose(rows_agree_ ? rows_ : rows_ + first_row * kPitch, kPitch, width, count_,
                      panel_, width);
  return panel_;
}

}  // namespace latentops::cpu
