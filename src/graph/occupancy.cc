#include "graph/occupancy.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <queue>

namespace latentops::graph {
namespace {

// Only this many of the highest ranges are searched for a gap. With thousands of values alive at
// once, a search of all of them for each would take quadratic time.
constexpr int kMostRanges = 256;

void add_range(std::map<size_t, size_t>& ranges, size_t begin, size_t end) {
  auto next = ranges.upper_bound(begin);
  const bool continues = next != ranges.begin() && std::prev(next)->second >= begin;
  size_t& merged_end =
      (continues ? std::prev(next) : ranges.emplace_hint(next, begin, end))->second;
  merged_end = std::max(merged_end, end);
  for (; next != ranges.end() && next->first <= merged_end; next = ranges.erase(next))
    merged_end = std::max(merged_end, next->second);
}

// Walks one segment's ranges from the highest down.
struct Cursor {
  std::map<size_t, size_t>::const_reverse_iterator range;
  std::map<size_t, size_t>::const_reverse_iterator stop;

  bool operator<(const Cursor& other) const { return range->second < other.range->second; }
};

}  // namespace

Occupancy::Occupancy(size_t nodes) : leaves_(std::bit_ceil(nodes)), segments_(2 * leaves_) {}

size_t Occupancy::best_gap(const Lifetime& life) const {
  std::priority_queue<Cursor> cursors;
  const auto include = [&](const Ranges& ranges) {
    if (!ranges.empty()) cursors.push({ranges.rbegin(), ranges.rend()});
  };
  const auto [inside, above] = split(life);
  for (const size_t segment : inside) include(segments_[segment].sometimes);
  for (const size_t segment : above) include(segments_[segment].always);

  // Ranges come by falling end, so the bytes between one's end and the lowest begin so far are
  // free.
  size_t free_until = cursors.empty() ? 0 : cursors.top().range->second;
  size_t best = free_until;
  size_t best_size = std::numeric_limits<size_t>::max();
  for (int seen = 0; seen < kMostRanges; ++seen) {
    const size_t free_from = cursors.empty() ? 0 : cursors.top().range->second;
    if (free_from + life.bytes <= free_until && free_until - free_from <= best_size) {
      best = free_from;
      best_size = free_until - free_from;
    }
    if (cursors.empty()) break;
    Cursor cursor = cursors.top();
    cursors.pop();
    free_until = std::min(free_until, cursor.range->first);
    if (++cursor.range != cursor.stop) cursors.push(cursor);
  }
  return best;
}

void Occupancy::take(const Lifetime& life, size_t offset) {
  if (life.bytes == 0) return;
  const size_t end = offset + life.bytes;
  const auto [inside, above] = split(life);
  for (const size_t segment : inside) {
    add_range(segments_[segment].always, offset, end);
    add_range(segments_[segment].sometimes, offset, end);
  }
  for (const size_t segment : above) add_range(segments_[segment].sometimes, offset, end);
}

Occupancy::Split Occupancy::split(const Lifetime& life) const {
  const auto first = static_cast<size_t>(life.first);
  const auto end = static_cast<size_t>(life.last) + 1;
  Split found;
  const auto visit = [&](const auto& self, size_t segment, size_t begin, size_t length) {
    if (end <= begin || begin + length <= first) return;
    if (first <= begin && begin + length <= end) return found.inside.push_back(segment);
    found.above.push_back(segment);
    self(self, 2 * segment, begin, length / 2);
    self(self, 2 * segment + 1, begin + length / 2, length / 2);
  };
  visit(visit, 1, 0, leaves_);
  return found;
}

}  // namespace latentops::graph
