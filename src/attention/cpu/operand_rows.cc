#include "attention/cpu/operand_rows.h"

namespace latentops::cpu {
namespace {

bool is_well_spaced(const CacheLayout& layout) {
  const int64_t starts = reinterpret_cast<intptr_t>(layout.data) | layout.page_stride |
                         layout.row_stride | layout.head_stride;
  return layout.rows_are_contiguous() && layout.page_size >= gemm::kMaxLanes &&
         starts % kLineBytes == 0 && layout.row_stride % (8 * kLineBytes) != 0;
}

}  // namespace

OperandRows::OperandRows(const RowSource& source, int block_keys, Arena& arena)
    : source_(source),
      lie_well_(is_well_spaced(source.layout)),
      decoder_(source, block_keys + gemm::kMaxStep, arena),
      decoded_list_(arena.take<const std::byte*>(block_keys + gemm::kMaxStep)),
      decoded_(arena.take(block_keys * decoded_pitch(source.width) * gemm::kWordBytes)),
      zeros_(arena.take(decoded_pitch(source.width) * gemm::kWordBytes)) {}

void OperandRows::prepare(const gemm::Kernel& kernel, Isa isa, bool applies_group_scales) {
  kernel_ = &kernel;
  decoder_.prepare(kernel.operand, isa, applies_group_scales);
  stride_ = decoded_pitch(source_.width, kernel.operand) * size_of(kernel.operand);
  is_readable_ = kernel.reads(source_.type, source_.width);
  std::fill_n(zeros_, stride_, std::byte{0});
}

void OperandRows::load(const KeyBlock& block, int64_t head, Access access, const uint8_t* wanted) {
  if (source_.width == 0) return;
  int count = 0;
  for (const KeyBlock::Run& run : block.runs()) {
    decoder_.point(count, run.count, run.page, run.row, head);
    count += run.count;
  }
  for (int r = 0; wanted != nullptr && r < count; ++r) {
    if (wanted[r] == 0) decoder_.point(r, nullptr);
  }
  list_ = decoder_.stored(count);
  access_ = access;
  is_movable_ = kernel_->takes_lane_ranges && access == Access::in_place && wanted == nullptr &&
                source_.layout.rows_are_contiguous();
  listed_head_ = head;
  offset_ = 0;
  type_ = access == Access::in_place ? source_.type : kernel_->operand;
  if (access == Access::in_place) {
    if (wanted != nullptr)
      std::replace(list_, list_ + count, static_cast<const std::byte*>(nullptr),
                   static_cast<const std::byte*>(zeros_));
    pad_list(count);
  } else if (access == Access::decoded) {
    decoder_.decode({0, count, 0, source_.width}, decoded_, stride_);
    list_decoded(count, stride_);
  }
}

void OperandRows::list_decoded(int count, int64_t stride) {
  list_ = decoded_list_;
  for (int r = 0; r < count; ++r) list_[r] = decoded_ + r * stride;
  pad_list(count);
}

void OperandRows::pad_list(int count) {
  // A row of zeros could not move to another head. The few-rows kernel needs none: it only scores
  // the padding, and the softmax masks those scores.
  std::fill_n(list_ + count, is_movable_ ? kernel_->mr : gemm::kMaxStep,
              is_movable_ ? list_[0] : zeros_);
}

}  // namespace latentops::cpu
