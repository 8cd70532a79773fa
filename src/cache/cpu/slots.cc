#include "cache/cpu/slots.h"

#include <algorithm>
#include <bit>
#include <span>

#include "core/walk.h"

namespace latentops::cpu {
namespace {

constexpr int64_t kSkipped = -1;

// Swaps a slot with its held-back form, which is below kSkipped. kSkipped stays as it is.
constexpr int64_t flip(int64_t slot) { return -2 - slot; }

}  // namespace

SlotPlan::SlotPlan(const Tensor& index, Indexing indexing, int64_t batches, int64_t length,
                   const CacheLayout& layout, bool in_parallel, Arena& arena)
    : index_(index),
      indexing_(indexing),
      tokens_(batches * length),
      length_(length),
      layout_(layout),
      own_(arena.take<int64_t>(tokens_)) {
  if (!in_parallel) return;
  // A bit for each slot if that takes at most two words a token; otherwise slots are hashed.
  const int64_t bits = std::clamp(layout.capacity(), int64_t{64}, 64 * tokens_);
  seen_bits_ = static_cast<int>(std::bit_width(static_cast<uint64_t>(bits - 1)));
  seen_ = arena.take<uint64_t>(int64_t{1} << (seen_bits_ - 6));
}

void SlotPlan::fill() {
  if (indexing_ == Indexing::slot && index_.dtype == DType::int64 && is_dense(index_)) {
    slots_ = static_cast<const int64_t*>(index_.data);
  } else {
    read_index();
  }
  const std::span slots(slots_, tokens_);
  const auto rises = [&] {
    return std::ranges::adjacent_find(slots, std::greater_equal{}) == slots.end();
  };
  if (seen_ != nullptr && !rises()) hold_back_repeats();
}

void SlotPlan::read_index() {
  const int64_t page_size = layout_.page_size;
  const int64_t length = length_;
  slots_ = own_;
  int64_t* next = own_;
  int64_t token = 0;  // within its batch
  int64_t batch_start = 0;
  switch (indexing_) {
    case Indexing::slot:
      for_each_index(index_, [&](int64_t slot) { *next++ = std::max(slot, kSkipped); });
      break;
    case Indexing::row_of_batch:
      for_each_index(index_, [&](int64_t row) {
        *next++ = row < 0 ? kSkipped : batch_start + row;
        if (++token < length) return;
        token = 0;
        batch_start += page_size;
      });
      break;
    case Indexing::page_of_block:
      for_each_index(index_, [&](int64_t slot) {
        const int64_t count = std::min(page_size, length - token);
        const int64_t first = slot / page_size * page_size;
        for (int64_t row = 0; row < count; ++row) *next++ = slot < 0 ? kSkipped : first + row;
        token = token + count < length ? token + count : 0;
      });
      break;
  }
}

// A hash collision holds back a token that could have gone at once, which costs only time.
void SlotPlan::hold_back_repeats() {
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  const bool exact = layout_.capacity() <= int64_t{1} << seen_bits_;
  const uint64_t multiplier = exact ? 1 : kGoldenRatio;
  const int shift = exact ? 0 : 64 - seen_bits_;
  uint64_t* const seen = seen_;
  std::fill_n(seen, int64_t{1} << (seen_bits_ - 6), 0);
  const std::span slots(slots_, tokens_);
  for (const int64_t& slot : slots) {
    if (slot < 0) continue;
    const uint64_t bit = static_cast<uint64_t>(slot) * multiplier >> shift;
    const uint64_t word = seen[bit / 64];
    const uint64_t marked = word | uint64_t{1} << bit % 64;
    seen[bit / 64] = marked;
    if (word == marked) [[unlikely]]
      hold_back(&slot - slots.data());
  }
}

void SlotPlan::hold_back(int64_t token) {
  if (slots_ != own_) read_index();
  own_[token] = flip(own_[token]);
  any_held_back_ = true;
}

bool SlotPlan::turn_to_held_back() {
  if (!any_held_back_) return false;
  std::transform(own_, own_ + tokens_, own_, flip);
  return true;
}

}  // namespace latentops::cpu
