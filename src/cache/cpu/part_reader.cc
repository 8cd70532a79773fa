#include "cache/cpu/part_reader.h"

#include <algorithm>
#include <cstring>

#include "latentops/numbers.h"

namespace latentops::cpu {
namespace {

int64_t scale_bytes(const CachePart& part) { return part.tile_count() * int64_t{sizeof(float)}; }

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

PartReader::PartReader(const CachePart& part, int max_rows, Arena& arena)
    : part_(part),
      rows_(arena.take<const std::byte*>(max_rows)),
      scales_(arena.take<const std::byte*>(part.tiles ? max_rows : 0)) {
  if (!part.layout.rows_are_contiguous()) {
    dense_ = arena.take(max_rows * (part.row_bytes() + scale_bytes(part)));
  }
  if (part.scale == nullptr) return;
  factor_ = arena.take<float>(decoded_pitch(part.width));
  offset_ = arena.take<float>(decoded_pitch(part.width));
}

void PartReader::prepare(DType to, Isa isa, bool applies_tile_scales) {
  if (part_.width == 0) return;
  const Scaling scaling = part_.scale != nullptr               ? Scaling::columns
                          : part_.tiles && applies_tile_scales ? Scaling::tiles
                                                               : Scaling::none;
  decode_ = codec_kernels(isa).decode(part_.type, scaling, to);
  if (part_.scale == nullptr) return;
  std::fill_n(factor_, decoded_pitch(part_.width), 0);
  std::fill_n(offset_, decoded_pitch(part_.width), 0);
  fill_table(*part_.scale, part_.width, factor_);
  if (part_.offset != nullptr) fill_table(*part_.offset, part_.width, offset_);
  if (part_.scale_divides) return;
  std::transform(factor_, factor_ + part_.width, factor_, [](float scale) { return 1 / scale; });
}

void PartReader::point(int first, int count, int64_t page, int64_t row, int64_t head) {
  if (part_.width == 0) return;
  const auto fill = [&](const CacheLayout& layout, const std::byte** to) {
    const std::byte* const start = layout.row(page, row, head);
    const int64_t stride = layout.row_stride;
    for (int r = 0; r < count; ++r) to[first + r] = start + r * stride;
  };
  fill(part_.layout, rows_);
  if (part_.tiles) fill(part_.tiles.layout, scales_);
}

void PartReader::point_at_slots(int count, const int64_t* slots) {
  if (part_.width == 0) return;
  for (int r = 0; r < count; ++r) {
    rows_[r] = slots[r] < 0 ? nullptr : part_.layout.row(slots[r], 0);
    if (part_.tiles) scales_[r] = slots[r] < 0 ? nullptr : part_.tiles.layout.row(slots[r], 0);
  }
}

const std::byte* const* PartReader::gathered(int count, int64_t width) {
  if (part_.layout.rows_are_contiguous()) return rows_;
  const int64_t bytes = width * size_of(part_.type);
  gather(part_.layout, rows_, count, bytes, dense_);
  if (part_.tiles) gather(part_.layout, scales_, count, scale_bytes(part_), dense_ + count * bytes);
  return rows_;
}

void PartReader::decode(int count, int64_t width, void* to, int64_t stride) {
  if (width == 0) return;
  decode_({.from = gathered(count, width),
           .count = count,
           .width = width,
           .factor = factor_,
           .offset = offset_,
           .scales = scales_,
           .tile_width = part_.tiles.width,
           .to = static_cast<std::byte*>(to),
           .to_stride = stride});
}

}  // namespace latentops::cpu
