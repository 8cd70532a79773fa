#include "cache/cpu/part_writer.h"

#include <algorithm>

#include "core/numbers.h"

namespace latentops::cpu {

static_assert(kChunkBytes == kNzChunkBytes);

PartWriter::PartWriter(const CachePart& part, int64_t heads, Arena& arena) : part_(part) {
  if (!is_quantised(part.type)) return;
  const bool per_head = part.scale->elements() > part.width ||
                        (part.offset != nullptr && part.offset->elements() > part.width);
  table_pitch_ = per_head ? part.width : 0;
  table_size_ = per_head ? heads * part.width : part.width;
  scale_ = arena.take<float>(table_size_);
  offset_ = arena.take<float>(table_size_);
}

void PartWriter::prepare(const RowKernels& kernels, DType from, bool normalises, bool stream) {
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
                          .chunked = chunked,
                          .mode = mode_});
  if (scale_ == nullptr) return;
  fill_table(*part_.scale, table_size_, scale_);
  if (part_.offset != nullptr) {
    fill_table(*part_.offset, table_size_, offset_);
  } else {
    std::fill_n(offset_, table_size_, -0.0F);  // Adding -0 keeps the sign of a zero.
  }
}

}  // namespace latentops::cpu
