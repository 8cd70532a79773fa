// For the CUDA kernels: which row of cos and sin turns each row of x.
#pragma once

#include "ops/rope/op.h"
#include "rows/cuda/rows.h"

namespace latentops::cuda {

class AngleRows {
 public:
  AngleRows(const RopeArgs& args, const Queue& queue) {
    if (!args.positions) return;
    has_positions_ = true;
    positions_ = {&args.positions, "positions", queue};
    entries_ = args.positions.elements();
    table_rows_ = args.cos.shape[0];
    const Tensor bytes(args.positions.data, DType::uint8, ops::rope::positions_as_rows(args).shape);
    entry_of_row_ = Strided::rows_of(bytes, args.x.shape);
  }

  // cos or sin, with its rows numbered as `of` gives them.
  static TensorRows rows(const RopeArgs& args, const Tensor& angles) {
    return {angles, args.positions ? angles.shape : args.x.shape};
  }

  // Negative for a position outside the tables, which raises the device's flag.
  __device__ int64_t of(int64_t row) const {
    if (!has_positions_) return row;
    return positions_.from_zero_below(table_rows_, entry_of_row_.at(row) - entry_of_row_.at(0));
  }

  // Calls visit(run) for the runs that add to a row of an AngleGradient. To search every position
  // is slow for a long table, but it needs no atomics, so the order of the sum is fixed.
  template <class Visit>
  __device__ void for_each_run(int64_t row, Visit visit) const {
    const int64_t end = has_positions_ ? entries_ : row + 1;
    for (int64_t run = has_positions_ ? 0 : row; run < end; ++run) {
      if (!has_positions_ || positions_.from_zero_below(table_rows_, run) == row) visit(run);
    }
  }

 private:
  bool has_positions_ = false;
  Indices positions_;
  int64_t entries_ = 0;
  int64_t table_rows_ = 0;
  // Dense bytes in the shape of the positions. They are never read: a byte's offset is the number
  // of its entry, by which a bad one is reported.
  Strided entry_of_row_;
};

}  // namespace latentops::cuda
