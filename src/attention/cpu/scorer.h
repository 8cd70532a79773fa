// One thread's queries and keys, and their scores.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "attention/cpu/key_block.h"
#include "attention/cpu/schedule.h"

namespace latentops::cpu {

class Scorer {
 public:
  Scorer(const Scoring& scoring, int block, int block_keys, Arena& arena);

  void prepare(const TileKernels& kernels, bool applies_group_scales);

  // Calls visit(first row, rows, width) for each panel of a task. A buffer that has n rows for each
  // panel holds that panel's from value n * (first row) on.
  template <class Visit>
  void for_each_panel(const Task& task, Visit visit) const {
    for (int first = 0; first < task.rows; first += kernels_->panel_width) {
      const int rows = std::min(kernels_->panel_width, task.rows - first);
      visit(first, rows, (rows + kernels_->lanes - 1) & -kernels_->lanes);
    }
  }

  void pack_queries(const Task& task);
  OperandRows& keys(size_t segment) { return keys_[segment]; }
  // The first `count` keys against one panel. The scores last until the next call.
  Panel score(int first_row, int width, int count, PrefetchList& ahead);

 private:
  int64_t words_of(size_t segment) const;
  Panel packed(size_t segment, int first_row, int width) const;

  const Scoring& scoring_;
  const TileKernels* kernels_ = nullptr;
  std::array<RowDecoder, 2> queries_;
  std::array<OperandRows, 2> keys_;
  std::array<float*, 2> packed_;
  float* unpacked_;
  float* scores_;
};

}  // namespace latentops::cpu
