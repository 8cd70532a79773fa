#include "ops/lightning_indexer/best_keys.h"

#include <algorithm>
#include <array>

#include "latentops/numbers.h"
#include "ops/lightning_indexer/order.h"

namespace latentops::ops::lightning_indexer {

int64_t BestKeys::capacity_for(int64_t kept) { return round_up(2 * (kept + kMaxOffer), 8); }

size_t BestKeys::bytes_for(int64_t kept) {
  return sizeof(BestKeys) + capacity_for(kept) * sizeof(Rank);
}

// With no branch on the ranks, since they cannot be predicted.
template <class RankAt>
void BestKeys::gather(int64_t count, RankAt rank_at) {
  const int64_t capacity = capacity_for(kept_);
  for (int64_t i = 0; i < count;) {
    if (capacity - count_ < std::min<int64_t>(count - i, kMaxOffer)) prune();
    const Rank bar = bar_;
    Rank* next = ranks() + count_;
    for (const int64_t end = std::min(count, i + capacity - count_); i < end; ++i) {
      *next = rank_at(i);
      next += *next < bar ? 1 : 0;
    }
    count_ = next - ranks();
  }
}

void BestKeys::offer(std::span<const float> scores, int64_t first_position) {
  std::array<uint32_t, kMaxOffer> orders;
  std::ranges::transform(scores, orders.begin(), order_of);
  gather(std::ssize(scores),
         [&](int64_t i) { return Rank{orders[i]} << 32 | (first_position + i); });
}

void BestKeys::offer(BestKeys& other) {
  gather(other.count_, [theirs = other.ranks()](int64_t i) { return theirs[i]; });
}

void BestKeys::prune() {
  if (count_ <= kept_) return;
  std::nth_element(ranks(), ranks() + kept_, ranks() + count_);
  bar_ = ranks()[kept_];
  count_ = kept_;
}

std::span<const BestKeys::Rank> BestKeys::sorted() {
  prune();
  std::sort(ranks(), ranks() + count_);
  return {ranks(), ranks() + count_};
}

}  // namespace latentops::ops::lightning_indexer
