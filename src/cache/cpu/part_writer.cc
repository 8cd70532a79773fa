#include "cache/cpu/part_writer.h"

#include <algorithm>

#include "cpu/codec.h"
#include "latentops/numbers.h"

namespace latentops::cpu {

static_assert(kChunkBytes == kNzChunkBytes);

PartWriter::PartWriter(const CachePart& part, int64_t heads, Arena& arena) : part_(part) {
  if (part.scale == nullptr) return;
  const bool per_head = part.scale->elements() > part.width ||
                        (part.offset != nullptr && part.offset->elements() > part.width);
  table_pitch_ = per_head ? part.width : 0;
  table_size_ = per_head ? heads * part.width : part.width;
  scale_ = arena.take<float>(table_size_);
  offset_ = arena.take<float>(table_size_);
}

bool PartWriter::takes(const CachePart& part, DType from) {
  return from == DType::fp32 || (!part.tiles && (size_of(part.type) != 2 || part.type == from));
}

void PartWriter::locate_scales(int count, const int64_t* slots, StoreJob& job) const {
  job.tile_width = part_.tiles.width;
  job.least_scale = part_.tiles.least;
  for (int r = 0; r < count; ++r) {
    if (slots[r] >= 0) job.scales_to[r] = part_.tiles.layout.row(slots[r], 0);
  }
}

void PartWriter::prepare(const RowKernels& kernels, DType from, bool normalises, bool stream) {
  if (part_.tiles) {
    store_ = codec_kernels().store_tiles(part_.type);
    return;
  }
  const CacheLayout& layout = part_.layout;
  const bool chunked = !layout.rows_are_contiguous();
  const uint64_t address_bits = reinterpret_cast<uintptr_t>(layout.data) | layout.page_stride |
                                layout.row_stride | layout.head_stride;
  if (chunked || part_.row_bytes() % kLineBytes == 0) {
    mode_ = store_mode(stream, address_bits, chunked ? kChunkBytes : kLineBytes);
  }
  store_ = kernels.store({.from = from,
                          .to = part_.type,
                          .normalises = normalises,
                          .is_plain = !chunked && !streams()});
  if (scale_ == nullptr) return;
  fill_table(*part_.scale, table_size_, scale_);
  if (part_.scale_divides) std::fill_n(scale_, table_size_, 1 / scale_[0]);
  if (part_.offset != nullptr) {
    fill_table(*part_.offset, table_size_, offset_);
  } else {
    std::fill_n(offset_, table_size_, -0.0F);  // Adding -0 keeps the sign of a zero.
  }
}

}  // namespace latentops::cpu
