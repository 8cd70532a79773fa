#pragma once

#include <cstdint>

#include "core/arena.h"
#include "cpu/codec.h"
#include "latentops/numbers.h"
#include "rows/layout.h"

namespace latentops::cpu {

// A rectangle of a batch of rows.
struct Piece {
  int first_row = 0;
  int rows = 0;
  int64_t first_column = 0;  // a multiple of kScaleGroup
  int64_t columns = 0;
};

// Finds a batch of rows of a source, and decodes them. Each thread needs its own.
class RowDecoder {
 public:
  RowDecoder(const RowSource& source, int max_rows, Arena& arena);

  // Picks the kernel, and makes fp32 tables of the scales and offsets.
  void prepare(DType to, Isa isa = active_isa(), bool applies_group_scales = true);

  // Makes rows [first, first + count) of the batch those from `row` on, in one page.
  void point(int first, int count, int64_t page, int64_t row, int64_t head);
  // A negative slot gives a row of zeros.
  void point_at_slots(int count, const int64_t* slots);
  // Null gives a row of zeros.
  void point(int r, const std::byte* row) { rows_[r] = row; }

  // Each of these ends the batch. Rows that are not contiguous are gathered first.
  const std::byte** stored(int count) { return gathered(count, source_.width); }
  void decode(int count, void* to, int64_t stride) { decode(count, source_.width, to, stride); }
  void decode(int count, int64_t width, void* to, int64_t stride);

  // Any piece of a batch that stored() has ended.
  void decode(const Piece& piece, void* to, int64_t stride) const;

  // Where a row's group scales lie, once the batch has ended.
  const std::byte* scales(int r) const { return scales_[r]; }

 private:
  const std::byte** gathered(int count, int64_t width);

  const RowSource& source_;
  const std::byte** rows_;
  const std::byte** scales_;
  std::byte* dense_ = nullptr;
  float* factor_ = nullptr;
  float* offset_ = nullptr;
  DecodeRows decode_ = nullptr;
};

// Values in a buffer for one decoded row. An odd number of lines spreads a column over all of a
// cache's sets.
constexpr int64_t decoded_pitch(int64_t width, DType type = DType::fp32) {
  const int64_t per_line = kLineBytes / size_of(type);
  return width == 0 ? 0 : (round_up(width, kDecodeStep) / per_line | 1) * per_line;
}

}  // namespace latentops::cpu
