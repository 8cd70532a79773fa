// Transformed weights, as the B of the fp32 matrix kernel: [panels, 36, Cin, a panel of output
// channels]. The last panel may be narrower. A label follows them, in the room of one more input
// channel.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cpu/gemm.h"
#include "cpu/isa.h"
#include "latentops/runtime.h"
#include "latentops/tensor.h"
#include "ops/conv2d_3x3/op.h"

namespace latentops::ops::conv2d_3x3 {

class PackedWeights {
 public:
  // Transforms `weight` into `to`, which is [Cout, Cin + 1, 36].
  PackedWeights(const Tensor& weight, float* to, const Context& context);
  // Throws Error unless its label has this shape and the level's instruction set.
  PackedWeights(const Tensor& packed, const cpu::Level& level);

  // [Cin, channels_in(panel)]
  float* at(int64_t panel, int64_t point) const {
    return data_ + (panel * width_ * conv::kPoints + point * channels_in(panel)) * inputs_;
  }

 private:
  int64_t channels_in(int64_t panel) const { return std::min(outputs_ - panel * width_, width_); }
  float* label() const { return data_ + outputs_ * inputs_ * conv::kPoints; }

  float* data_;
  int64_t outputs_;
  int64_t inputs_;
  const cpu::Level& level_;
  int64_t width_ = cpu::gemm::choose(level_, {}).max_n;
};

}  // namespace latentops::ops::conv2d_3x3
