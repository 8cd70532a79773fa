// Attention's second product: the weighted sum of a block's values.
#pragma once

#include <cstdint>

#include "attention/cpu/operand_rows.h"

namespace latentops::cpu {

class ValueProduct {
 public:
  ValueProduct(int64_t columns, int block_keys, Arena& arena)
      : columns_(columns), packed_(arena.take(gemm::packed_a_bytes(block_keys, columns))) {}

  void prepare(const gemm::Kernel& kernel) { kernel_ = &kernel; }

  // Once `values` has loaded a block of this many keys.
  void start_block(OperandRows& values, int keys, bool is_for_one_panel, PrefetchList& ahead);

  // In these lanes, sums = sums * rescale + values^T weights, over the first `keys` of the block.
  void gemm_pv(gemm::Panel weights, gemm::Lanes lanes, int keys, const float* rescale,
               gemm::Sums sums, PrefetchList& ahead);

 private:
  OperandRows* values_ = nullptr;
  int64_t columns_;
  std::byte* packed_;
  const gemm::Kernel* kernel_ = nullptr;
  gemm::Strided whole_{};  // all the values, if they have been packed at once
};

}  // namespace latentops::cpu
