#include "rows/cpu/decoder.h"

#include <algorithm>
#include <cstring>

#include "latentops/numbers.h"
#include "rows/cpu/float_rows.h"

namespace latentops::cpu {
namespace {

template <int64_t kChunk>
void gather_chunks(const std::byte** rows, int count, int64_t stride, int64_t bytes,
                   std::byte* to) {
  for (int r = 0; r < count; ++r, to += bytes) {
    const std::byte* const from = rows[r];
    if (from == nullptr) continue;
    for (int64_t chunk = 0; chunk < bytes / kChunk; ++chunk)
      std::memcpy(to + chunk * kChunk, from + chunk * stride, kChunk);
    rows[r] = to;
  }
}

// Makes the rows contiguous, and points at the copies.
void gather(const CacheLayout& layout, const std::byte** rows, int count, int64_t bytes,
            std::byte* to) {
  switch (layout.chunk_bytes) {
    case 1: return gather_chunks<1>(rows, count, layout.chunk_stride, bytes, to);
    case 2: return gather_chunks<2>(rows, count, layout.chunk_stride, bytes, to);
    case 4: return gather_chunks<4>(rows, count, layout.chunk_stride, bytes, to);
    default: return gather_chunks<kNzChunkBytes>(rows, count, layout.chunk_stride, bytes, to);
  }
}

}  // namespace

RowDecoder::RowDecoder(const RowSource& source, int max_rows, Arena& arena)
    : source_(source),
      rows_(arena.take<const std::byte*>(max_rows)),
      scales_(arena.take<const std::byte*>(source.groups ? max_rows : 0)) {
  if (!source.layout.rows_are_contiguous()) {
    dense_ = arena.take(max_rows * (source.row_bytes() + source.scale_bytes()));
  }
  if (source.scale == nullptr) return;
  factor_ = arena.take<float>(decoded_pitch(source.width));
  offset_ = arena.take<float>(decoded_pitch(source.width));
}

void RowDecoder::prepare(DType to, Isa isa, bool applies_group_scales) {
  if (source_.width == 0) return;
  const Scaling scaling = source_.scale != nullptr                 ? Scaling::columns
                          : source_.groups && applies_group_scales ? Scaling::groups
                                                                   : Scaling::none;
  const auto& kernels = kernels_for<CodecKernels>(isa);
  decode_ = source_.groups.are_bytes() ? kernels.decode_byte_scaled(source_.type, to)
                                       : kernels.decode(source_.type, scaling, to);
  if (source_.scale == nullptr) return;
  std::fill_n(factor_, decoded_pitch(source_.width), 0);
  std::fill_n(offset_, decoded_pitch(source_.width), 0);
  fill_table(*source_.scale, source_.width, factor_);
  if (source_.offset != nullptr) fill_table(*source_.offset, source_.width, offset_);
  if (source_.scale_divides) return;
  std::transform(factor_, factor_ + source_.width, factor_, [](float scale) { return 1 / scale; });
}

void RowDecoder::point(int first, int count, int64_t page, int64_t row, int64_t head) {
  if (source_.width == 0) return;
  const auto fill = [&](const CacheLayout& layout, const std::byte** to) {
    const std::byte* const start = layout.row(page, row, head);
    const int64_t stride = layout.row_stride;
    for (int r = 0; r < count; ++r) to[first + r] = start + r * stride;
  };
  fill(source_.layout, rows_);
  if (source_.groups) fill(source_.groups.layout, scales_);
}

void RowDecoder::point_at_slots(int count, const int64_t* slots) {
  if (source_.width == 0) return;
  for (int r = 0; r < count; ++r) {
    rows_[r] = slots[r] < 0 ? nullptr : source_.layout.row(slots[r], 0);
    if (source_.groups)
      scales_[r] = slots[r] < 0 ? nullptr : source_.groups.layout.row(slots[r], 0);
  }
}

const std::byte** RowDecoder::gathered(int count, int64_t width) {
  if (source_.layout.rows_are_contiguous()) return rows_;
  const int64_t bytes =
      width == source_.width ? source_.row_bytes() : width * size_of(source_.type);
  gather(source_.layout, rows_, count, bytes, dense_);
  if (source_.groups)
    gather(source_.layout, scales_, count, source_.scale_bytes(), dense_ + count * bytes);
  return rows_;
}

void RowDecoder::decode(int count, int64_t width, void* to, int64_t stride) {
  if (width == 0) return;
  gathered(count, width);
  decode({.rows = count, .columns = width}, to, stride);
}

void RowDecoder::decode(const Piece& piece, void* to, int64_t stride) const {
  decode_({.from = rows_ + piece.first_row,
           .count = piece.rows,
           .first = piece.first_column,
           .width = piece.columns,
           .factor = factor_,
           .offset = offset_,
           .scales = source_.groups ? scales_ + piece.first_row : nullptr,
           .group_width = source_.groups.width,
           .body_width = source_.body_width(),
           .to = static_cast<std::byte*>(to),
           .to_stride = stride});
}

}  // namespace latentops::cpu
