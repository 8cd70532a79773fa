// A block of keys: where they lie, and which memory that is.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>

#include "attention/attention.h"
#include "attention/cpu/schedule.h"
#include "cpu/prefetch_list.h"

namespace latentops::cpu {

struct KeyBlock {
  // Neighbouring rows of a page.
  struct Run {
    int64_t page;
    int64_t row;
    int count;
  };

  // Takes the first `most` of these keys of a sequence, leaving out gaps.
  void find(const Scoring& scoring, int64_t sequence, const Split& split, int most);

  std::span<const Run> runs() const { return std::span(all_runs).first(run_count); }

  int cache = 0;
  int64_t first = 0;  // position
  int64_t end = 0;
  int count = 0;
  size_t run_count = 0;
  std::array<Run, kMaxBlockKeys> all_runs;
};

// The bytes that a key has in a cache. Parts that follow each other in a row count as one.
class Footprint {
 public:
  Footprint(std::initializer_list<const RowSource*> sources);

  void list(const KeyBlock& block, int64_t first_head, int heads, PrefetchList& ahead) const;

 private:
  struct Span {
    CacheLayout layout;
    int64_t bytes = 0;
  };

  void add(const CacheLayout& layout, int64_t bytes);

  std::array<Span, 6> spans_;
  size_t count_ = 0;
  bool is_pair_ = false;  // two spans whose rows lie alike, as keys and values usually do
};

}  // namespace latentops::cpu
