// One thread's queries and keys, and their scores: the half of attention that the indexer shares.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "attention/cpu/operand_rows.h"
#include "attention/cpu/schedule.h"

namespace latentops::cpu {

// The rows of a task that one call of a matrix kernel takes, each in a lane. In a buffer that has n
// values for each row, the panel's start at value n * first.
struct PanelRows {
  int first = 0;
  int count = 0;
  int width = 0;  // `count`, rounded up to whole vectors
};

class Scorer {
 public:
  Scorer(const Scoring& scoring, int most_rows, int block_keys, Arena& arena);

  void prepare(const gemm::Kernel& kernel, Isa isa, bool applies_group_scales);

  template <class Visit>
  void for_each_panel(const Task& task, Visit visit) const {
    for (int first = 0; first < task.rows; first += kernel_->max_n) {
      const int count = std::min(kernel_->max_n, task.rows - first);
      visit(PanelRows{first, count, (count + kernel_->nr - 1) & -kernel_->nr});
    }
  }

  void pack_queries(const Task& task);
  // Says which cache the keys of the next products come from.
  void turn_to(int cache) { cache_ = cache; }
  OperandRows& keys(size_t segment) { return keys_[cache_][segment]; }

  // [keys, width]
  gemm::Panel scores(const PanelRows& panel) const { return {scores_, panel.width}; }
  // Fills these lanes of the scores, for the first `count` of the keys that were loaded last.
  void gemm_qk(const PanelRows& panel, gemm::Lanes lanes, int count, PrefetchList& ahead);

 private:
  float* packed(size_t segment, const PanelRows& panel, int64_t column = 0) const;

  const Scoring& scoring_;
  const gemm::Kernel* kernel_ = nullptr;
  std::array<RowDecoder, 2> queries_;
  std::array<std::array<OperandRows, 2>, kMaxCaches> keys_;
  int cache_ = 0;
  std::array<float*, 2> packed_;
  float* unpacked_;
  float* scores_;
};

}  // namespace latentops::cpu
