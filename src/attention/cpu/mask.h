#pragma once

#include <array>
#include <cstdint>

#include "attention/cpu/key_block.h"
#include "attention/cpu/schedule.h"
#include "attention/cpu/softmax.h"
#include "rows/cpu/decoder.h"

namespace latentops::cpu {

// One thread's block of a mask, as terms to add to the scores.
class MaskBlock {
 public:
  // `mask` may be null, and then nothing else may be called.
  MaskBlock(const Tensor* mask, int most_rows, Arena& arena);

  void prepare(Isa isa) {
    kernels_ = &kernels_for<SoftmaxKernels>(isa);
    decoder_.prepare(DType::fp32, isa);
  }

  // `visible` is the keys that each of the task's rows sees without the mask.
  void load(const Task& task, int64_t group, const KeyBlock& block, const KeyRange* visible);

  // Finds the keys that any of these rows sees. False if there is none.
  bool find_seen(int first_row, int rows);
  // A flag for each key that was found; null if that is all of them.
  const uint8_t* seen() const { return all_seen_ ? nullptr : seen_.data(); }
  // Laid out as a panel's scores. They last until the next call.
  const float* terms(int first_row, int width);

 private:
  static constexpr int64_t kPitch = decoded_pitch(kMaxBlockKeys);

  const SoftmaxKernels* kernels_ = nullptr;
  RowSource source_;
  RowDecoder decoder_;
  float* rows_;
  float* panel_;
  std::array<uint8_t, kMaxBlockKeys> seen_{};
  bool all_seen_ = true;
  int count_ = 0;
  int64_t first_key_ = 0;
  const KeyRange* visible_ = nullptr;
  bool rows_agree_ = false;  // as in a padding mask; then one panel serves for all
  int panel_width_ = 0;
};

}  // namespace latentops::cpu
