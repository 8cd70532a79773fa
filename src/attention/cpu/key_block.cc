#include "attention/cpu/key_block.h"

#include <algorithm>

#include "latentops/numbers.h"

namespace latentops::cpu {

void KeyBlock::find(const Scoring& scoring, int64_t sequence, const Split& split, int most) {
  const Sequences& sequences = scoring.sequences_in(split.cache);
  const CacheLayout& layout = scoring.keys_in(split.cache)[0].layout;
  const int64_t limit = split.keys.end;
  cache = split.cache;
  first = end = split.keys.begin;
  count = 0;
  run_count = 0;
  while (end < limit && count < most) {
    const int64_t slot = sequences.slot_of(sequence, end, layout);
    int64_t rows = 1;
    if (slot >= 0) {
      const int64_t page = layout.page_of(slot);
      const int64_t row = slot - page * layout.page_size;
      if (sequences.order != KeyOrder::listed) {
        rows = std::min<int64_t>({layout.page_size - row, limit - end, most - count});
      }
      all_runs[run_count++] = {page, row, static_cast<int>(rows)};
      count += static_cast<int>(rows);
    }
    end += rows;
  }
}

Footprint::Footprint(std::initializer_list<const RowSource*> sources) {
  for (const RowSource* source : sources) {
    add(source->layout, source->row_bytes());
    add(source->groups.layout, source->scale_bytes());
  }
  CacheLayout second = spans_[1].layout;
  second.data = spans_[0].layout.data;
  is_pair_ = count_ == 2 && spans_[0].bytes == spans_[1].bytes && spans_[0].layout == second;
}

void Footprint::add(const CacheLayout& layout, int64_t bytes) {
  const bool is_nz = layout.chunk_bytes == kNzChunkBytes;
  if (bytes == 0 || (!is_nz && !layout.rows_are_contiguous())) return;
  Span* const last = count_ > 0 ? &spans_[count_ - 1] : nullptr;
  if (last != nullptr && layout.rows_are_contiguous() && last->layout.rows_are_contiguous() &&
      last->layout.from_byte(last->bytes) == layout) {
    last->bytes += bytes;
  } else {
    spans_.at(count_++) = {layout, bytes};
  }
}

void Footprint::list(const KeyBlock& block, int64_t first_head, int heads,
                     PrefetchList& ahead) const {
  ahead.clear();
  const uintptr_t to_twin = is_pair_ ? reinterpret_cast<uintptr_t>(spans_[1].layout.data) -
                                           reinterpret_cast<uintptr_t>(spans_[0].layout.data)
                                     : 0;
  for (const auto& [layout, row_bytes] : std::span(spans_).first(is_pair_ ? 1 : count_)) {
    // Heads that are neighbours in memory count as one wide row.
    const int joined = layout.head_stride == row_bytes ? heads : 1;
    const int64_t bytes = row_bytes * joined;
    // Two separate heads are prefetched side by side, so that each is one unbroken stream from
    // block to block.
    const bool takes_both = heads == 2 && joined == 1;
    const uintptr_t to_second_head = takes_both ? layout.head_stride : 0;
    const auto add = [&](const std::byte* first, int64_t count) {
      ahead.add(first, count, to_twin, to_second_head);
    };
    for (int64_t head = first_head; head < first_head + heads; head += takes_both ? 2 : joined) {
      for (const KeyBlock::Run& run : block.runs()) {
        const std::byte* const first = layout.row(run.page, run.row, head);
        if (!layout.rows_are_contiguous()) {
          // NZ keeps 32 bytes of each row together, and a prefetch takes 256. For a run of fewer
          // than 4 rows most of that would be other rows' bytes, so it is not prefetched.
          for (int64_t chunk = 0; run.count >= 4 && chunk < bytes / kNzChunkBytes; ++chunk)
            add(first + chunk * layout.chunk_stride, run.count * kNzChunkBytes);
        } else if (layout.row_stride == bytes) {
          add(first, run.count * bytes);
        } else {
          for (int r = 0; r < run.count; ++r) add(first + r * layout.row_stride, bytes);
        }
      }
    }
  }
}

}  // namespace latentops::cpu
