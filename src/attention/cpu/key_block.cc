#include "attention/cpu/key_block.h"

#include <algorithm>

#include "latentops/numbers.h"

namespace latentops::cpu {

void KeyBlock::find(const Sequences& sequences, int64_t sequence, const CacheLayout& layout,
                    int64_t begin, int64_t limit, int most) {
  first = end = begin;
  count = 0;
  run_count = 0;
  while (end < limit && count < most) {
    const int64_t slot = sequences.slot_of(sequence, end, layout);
    int64_t rows = 1;
    if (slot >= 0) {
      const int64_t page = layout.page_of(slot);
      const int64_t row = slot - page * layout.page_size;
      if (sequences.order != KeyOrder::listed) {
        rows = std::min<int64_t>({layout.page_size - row, limit - end, most - count});
      }
      all_runs[run_count++] = {page, row, static_cast<int>(rows)};
      count += static_cast<int>(rows);
    }
    end += rows;
  }
}

Footprint::Footprint(std::initializer_list<const RowSource*> sources) {
  for (const RowSource* source : sources) {
    add(source->layout, source->row_bytes());
    add(source->groups.layout, source->scale_bytes());
  }
}

void Footprint::add(const CacheLayout& layout, int64_t bytes) {
  const bool is_nz = layout.chunk_bytes == kNzChunkBytes;
  if (bytes == 0 || (!is_nz && !layout.rows_are_contiguous())) return;
  Span* const last = count_ > 0 ? &spans_[count_ - 1] : nullptr;
  if (last != nullptr && layout.rows_are_contiguous() && last->layout.rows_are_contiguous() &&
      last->layout.from_byte(last->bytes) == layout) {
    last->bytes += bytes;
  } else {
    spans_.at(count_++) = {layout, bytes};
  }
}

void Footprint::list(const KeyBlock& block, int64_t head, PrefetchList& ahead) const {
  ahead.clear();
  for (const auto& [layout, bytes] : std::span(spans_).first(count_)) {
    for (const KeyBlock::Run& run : block.runs()) {
      const std::byte* const first = layout.row(run.page, run.row, head);
      if (!layout.rows_are_contiguous()) {
        // A few rows of NZ are many scraps of lines, for which a piece is too large.
        for (int64_t chunk = 0; run.count >= kRowStep && chunk < bytes / kNzChunkBytes; ++chunk)
          ahead.add(first + chunk * layout.chunk_stride, run.count * kNzChunkBytes);
      } else if (layout.row_stride == bytes) {
        ahead.add(first, run.count * bytes);
      } else {
        for (int r = 0; r < run.count; ++r) ahead.add(first + r * layout.row_stride, bytes);
      }
    }
  }
}

OperandRows::OperandRows(const RowSource& source, int block_keys, Arena& arena)
    : source_(source),
      reader_(source, block_keys, arena),
      rows_(arena.take<const std::byte*>(block_keys)),
      decoded_(arena.take(block_keys * decoded_pitch(source.width) * kWordBytes)),
      zeros_(arena.take(decoded_pitch(source.width) * kWordBytes)) {}

void OperandRows::prepare(const TileKernels& kernels, bool applies_group_scales) {
  const DType operand = kernels.operand;
  reader_.prepare(operand, kernels.isa, applies_group_scales);
  stride_ = decoded_pitch(source_.width, operand) * size_of(operand);
  is_operand_ = source_.type == operand && source_.row_bytes() % kWordBytes == 0;
  std::fill_n(zeros_, stride_, std::byte{0});
}

void OperandRows::load(const KeyBlock& block, int64_t head, bool may_borrow,
                       const uint8_t* wanted) {
  if (source_.width == 0) return;
  int count = 0;
  for (const KeyBlock::Run& run : block.runs()) {
    reader_.point(count, run.count, run.page, run.row, head);
    count += run.count;
  }
  for (int r = 0; wanted != nullptr && r < count; ++r) {
    if (wanted[r] == 0) reader_.point(r, nullptr);
  }
  if (may_borrow && is_operand_) {
    const std::byte* const* stored = reader_.stored(count);
    for (int r = 0; r < count; ++r) rows_[r] = stored[r] != nullptr ? stored[r] : zeros_;
  } else {
    reader_.decode(count, decoded_, stride_);
    for (int r = 0; r < count; ++r) rows_[r] = decoded_ + r * stride_;
  }
  std::fill(rows_ + count, rows_ + round_up(count, kRowStep), zeros_);
}

}  // namespace latentops::cpu
