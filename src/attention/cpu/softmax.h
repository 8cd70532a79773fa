// FlashAttention's online softmax, on a panel of scores that has a lane for each query. So it takes
// no maximum or sum across lanes.
#pragma once

#include <cstdint>

#include "cpu/gemm.h"

namespace latentops::cpu {

// Scores go through the kernels in steps of this many keys.
inline constexpr int kKeyStep = 4;

// Over the keys so far, with `unit` as in ScoreScale: the largest score, and the sum of
// exp(unit * (score - largest)). Each has a lane for each query. With bf16 weights, `largest` may
// lag a little behind the true one.
struct SoftmaxStats {
  float* largest = nullptr;
  float* sum = nullptr;
};

// A call's scale is factor * unit. A positive one of ordinary size is all in `unit`, which costs
// nothing: it joins the constant by which exp() changes to base 2. Otherwise, or if a mask has to
// be added to true scores, it is all in `factor`, which takes a pass over the scores.
struct ScoreScale {
  ScoreScale(float scale, bool is_masked) {
    (!is_masked && scale >= 0x1p-60F && scale <= 0x1p60F ? unit : factor) = scale;
  }

  float factor = 1;
  float unit = 1;
};

// Turns a block's scores into weights, in place, and updates the statistics. The weights are
// gemm_tn's B: fp32, or pairs of bf16.
struct SoftmaxJob {
  gemm::Panel scores{};  // with room for a multiple of kKeyStep
  int keys = 0;
  ScoreScale scale;
  const float* bias = nullptr;  // laid out as the scores
  // Each query sees keys [begins, ends) of the block. Both are null if all see all.
  const int32_t* begins = nullptr;
  const int32_t* ends = nullptr;
  SoftmaxStats stats{};
  float* rescale = nullptr;  // gets the factor by which the earlier keys' weights shrink
};

struct SoftmaxKernels {
  void (*update)(const SoftmaxJob& job, DType weights);
  // Adds the keys of `split` to those of `total`. `keep` and `take` get the factors by which each
  // one's weights shrink.
  void (*fold)(SoftmaxStats total, SoftmaxStats split, int width, float unit, float* keep,
               float* take);
  // Lays a mask's rows out as scores. Both sizes are rounded up to whole vectors.
  void (*transpose)(const float* from, int64_t from_pitch, int64_t rows, int64_t columns, float* to,
                    int64_t to_pitch);
};

}  // namespace latentops::cpu
