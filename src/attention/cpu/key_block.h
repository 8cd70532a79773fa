// A block of keys: where they lie, and their rows as operands.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>

#include "attention/attention.h"
#include "cpu/tiles.h"
#include "rows/cpu/decoder.h"

namespace latentops::cpu {

struct KeyBlock {
  // Neighbouring rows of a page.
  struct Run {
    int64_t page;
    int64_t row;
    int count;
  };

  // Takes the first `most` keys of positions [begin, limit) of a sequence, leaving out gaps.
  void find(const Sequences& sequences, int64_t sequence, const CacheLayout& layout, int64_t begin,
            int64_t limit, int most);

  std::span<const Run> runs() const { return std::span(all_runs).first(run_count); }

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

  void list(const KeyBlock& block, int64_t head, PrefetchList& ahead) const;

 private:
  struct Span {
    CacheLayout layout;
    int64_t bytes = 0;
  };

  void add(const CacheLayout& layout, int64_t bytes);

  std::array<Span, 6> spans_;
  size_t count_ = 0;
};

// One segment of a block's keys or values, in the operand type.
class OperandRows {
 public:
  OperandRows(const RowSource& source, int block_keys, Arena& arena);

  void prepare(const TileKernels& kernels, bool applies_group_scales = true);

  // With `may_borrow`, rows that are stored as operands are used where they lie. Rows whose flag in
  // `wanted` is 0 become zeros.
  void load(const KeyBlock& block, int64_t head, bool may_borrow, const uint8_t* wanted = nullptr);

  // Padded with rows of zeros to a multiple of kRowStep.
  const std::byte* const* rows() const { return rows_; }
  // Between rows that are not borrowed.
  int64_t stride() const { return stride_; }
  const RowDecoder& reader() const { return reader_; }

 private:
  const RowSource& source_;
  RowDecoder reader_;
  const std::byte** rows_;
  std::byte* decoded_;
  std::byte* zeros_;
  int64_t stride_ = 0;
  bool is_operand_ = false;
};

}  // namespace latentops::cpu
