// A block's keys or values, as the A of a matrix kernel.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "attention/cpu/key_block.h"
#include "cpu/gemm.h"
#include "rows/cpu/decoder.h"

namespace latentops::cpu {

// How a kernel gets at a block's rows.
enum class Access {
  in_place,   // where they are stored
  in_pieces,  // each piece is decoded just before its product, and so never leaves L1
  decoded,    // all are decoded at once, for several products
};

// One segment of the rows: MLA's keys have two, the latent and the rotary part.
class OperandRows {
 public:
  OperandRows(const RowSource& source, int block_keys, Arena& arena);

  void prepare(const gemm::Kernel& kernel, Isa isa, bool applies_group_scales = true);

  // `may_cut` allows pieces, which pay only if one panel reads the rows. With `needs_stride` the
  // kernel needs evenly spaced rows, and so cannot read them in place.
  Access best_access(bool may_cut, bool needs_stride = false) const {
    if (is_readable_ && !needs_stride) return Access::in_place;
    return may_cut && kernel_->decodes_in_pieces ? Access::in_pieces : Access::decoded;
  }

  // Whether a page's rows are as quick to read again as a decoded copy: aligned, evenly spaced for
  // a whole tile, and at a stride that does not crowd them into a few sets of L1.
  bool lie_well() const { return lie_well_; }

  // Rows whose flag in `wanted` is 0 become zeros.
  void load(const KeyBlock& block, int64_t head, Access access, const uint8_t* wanted = nullptr);

  // The same block for another key head, if the rows lie in place. That takes no new list. False
  // if they have to be loaded.
  bool move_to(int64_t head) {
    if (is_movable_) offset_ = (head - listed_head_) * source_.layout.head_stride;
    return is_movable_;
  }

  // Unless the access is in pieces.
  gemm::Rows rows(int64_t first_column = 0) const {
    return {list_, offset_ + first_column * size_of(type_), type_};
  }

  // Calls visit(piece, rows, strided) for pieces of at most this size that cover the first `count`
  // rows; or once for all of them, unless the access is in pieces. Only decoded rows are `strided`.
  template <class Visit>
  void for_each_piece(int count, int most_rows, int64_t most_columns, Visit visit) {
    if (access_ != Access::in_pieces)
      return visit(Piece{0, count, 0, source_.width}, rows(), gemm::Strided{decoded_, stride_});
    const int64_t stride = decoded_pitch(std::min(most_columns, source_.width)) * gemm::kWordBytes;
    for (int64_t column = 0; column < source_.width; column += most_columns) {
      for (int row = 0, listed = 0; row < count; row += most_rows) {
        const Piece piece{row, std::min(most_rows, count - row), column,
                          std::min(most_columns, source_.width - column)};
        if (std::exchange(listed, piece.rows) != piece.rows) list_decoded(piece.rows, stride);
        decoder_.decode(piece, decoded_, stride);
        visit(piece, rows(), gemm::Strided{decoded_, stride});
      }
    }
  }

  const RowDecoder& decoder() const { return decoder_; }

 private:
  void list_decoded(int count, int64_t stride);
  void pad_list(int count);

  const RowSource& source_;
  bool lie_well_;
  RowDecoder decoder_;
  const std::byte** decoded_list_;
  std::byte* decoded_;
  std::byte* zeros_;

  const gemm::Kernel* kernel_ = nullptr;
  int64_t stride_ = 0;  // of a decoded block
  bool is_readable_ = false;
  Access access_ = Access::decoded;
  const std::byte** list_ = nullptr;  // the decoder's, or that of the decoded rows
  bool is_movable_ = false;
  int64_t listed_head_ = 0;
  int64_t offset_ = 0;        // from the listed rows to those of the present head
  DType type_ = DType::fp32;  // of the listed rows
};

}  // namespace latentops::cpu
