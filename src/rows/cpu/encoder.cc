#include "rows/cpu/encoder.h"

#include <algorithm>

#include "cpu/codec.h"
#include "latentops/numbers.h"

namespace latentops::cpu {

static_assert(kChunkBytes == kNzChunkBytes);

RowEncoder::RowEncoder(const RowSource& target, int64_t heads, Arena& arena) : target_(target) {
  if (target.scale == nullptr) return;
  const bool per_head = target.scale->elements() > target.width ||
                        (target.offset != nullptr && target.offset->elements() > target.width);
  table_pitch_ = per_head ? target.width : 0;
  table_size_ = per_head ? heads * target.width : target.width;
  scale_ = arena.take<float>(table_size_);
  offset_ = arena.take<float>(table_size_);
}

bool RowEncoder::takes(const RowSource& target, DType from) {
  return from == DType::fp32 ||
         (!target.groups && (size_of(target.type) != 2 || target.type == from));
}

void RowEncoder::locate_scales(int count, const int64_t* slots, StoreJob& job) const {
  job.group_width = target_.groups.width;
  job.least_scale = target_.groups.least;
  job.scale_type = target_.groups.type;
  job.body_width = target_.body_width();
  for (int r = 0; r < count; ++r) {
    if (slots[r] >= 0) job.scales_to[r] = target_.groups.layout.row(slots[r], 0);
  }
}

void RowEncoder::prepare(const RowKernels& kernels, DType from, bool normalises, bool stream) {
  if (target_.groups) {
    store_ = kernels_for<CodecKernels>().quantise_groups(target_.type);
    return;
  }
  const CacheLayout& layout = target_.layout;
  const bool chunked = !layout.rows_are_contiguous();
  const uint64_t address_bits = reinterpret_cast<uintptr_t>(layout.data) | layout.page_stride |
                                layout.row_stride | layout.head_stride;
  if (chunked || target_.row_bytes() % kLineBytes == 0) {
    mode_ = store_mode(stream, address_bits, chunked ? kChunkBytes : kLineBytes);
  }
  store_ = kernels.store({.from = from,
                          .to = target_.type,
                          .normalises = normalises,
                          .is_plain = !chunked && !streams()});
  if (scale_ == nullptr) return;
  fill_table(*target_.scale, table_size_, scale_);
  if (target_.scale_divides) std::fill_n(scale_, table_size_, 1 / scale_[0]);
  if (target_.offset != nullptr) {
    fill_table(*target_.offset, table_size_, offset_);
  } else {
    std::fill_n(offset_, table_size_, -0.0F);  // Adding -0 keeps the sign of a zero.
  }
}

}  // namespace latentops::cpu
