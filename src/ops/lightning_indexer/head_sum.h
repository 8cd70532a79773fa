// The indexer's sum over heads, on a panel of scores that has a lane for each head.
#pragma once

#include "cpu/gemm.h"

namespace latentops::cpu {

struct HeadSumKernels {
  // totals[key] += the sum over the first `heads` lanes of weights * max(0, scores[key] *
  // scales[key]). `keys` is rounded up to a multiple of 4.
  void (*add)(gemm::Panel scores, int heads, int keys, const float* scales, const float* weights,
              float* totals);
};

}  // namespace latentops::cpu
