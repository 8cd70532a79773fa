// The online softmax, in base 2, and the folding of a context's splits.
#pragma once

#include <cuda_runtime.h>

#include <numbers>

#include "latentops/numbers.h"

namespace latentops::cuda {

inline constexpr float kLn2 = std::numbers::ln2_v<float>;

// Of the keys so far: sum = the sum of 2^(score - largest).
struct Softmax {
  float largest = -kInfinity;
  float sum = 0;

  __device__ float weight_of(float score) const {
    return exp2f(score - (largest == -kInfinity ? 0 : largest));
  }

  // Returns the factor for all that has been summed.
  __device__ float raise_to(float score) {
    const float before = largest;
    largest = fmaxf(largest, score);
    const float factor = weight_of(before);
    sum *= factor;
    return factor;
  }

  struct Shares {
    float kept;
    float added;

    __device__ float mix(float total, float split) const {
      return fmaf(split, added, total * kept);
    }
  };

  // Into no keys, a split is folded exactly. So its bits are the same whether one block folds all
  // the splits, or a block takes each and another folds their results.
  __device__ Shares fold(const Softmax& split) {
    const float kept = raise_to(split.largest);
    const float added = weight_of(split.largest);
    sum = fmaf(split.sum, added, sum);
    return {kept, added};
  }

  // The sink is in base e, as the caller gives it.
  __device__ float normaliser(float sink) const {
    return sum == 0 ? 0 : 1 / (sum + exp2f(fmaf(sink, 1 / kLn2, -largest)));
  }
  __device__ float lse() const { return fmaf(largest, kLn2, logf(sum)); }
};

}  // namespace latentops::cuda
