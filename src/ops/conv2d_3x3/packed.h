// Transformed weights, as the B of the fp32 matrix kernel: [panels, 36, Cin, a panel of output
// channels]. The last panel may be narrower. A label follows them, in the room of one more input
// channel.
#pragma once

#include <cstdint>

#include "cpu/gemm.h"
#include "cpu/isa.h"
#include "latentops/runtime.h"
#include "latentops/tensor.h"
#include "ops/conv2d_3x3/winograd.h"

namespace latentops::ops::conv2d_3x3 {

class PackedWeights {
 public:
  static Dims shape_for(int64_t outputs, int64_t inputs) {
    return {outputs, inputs + 1, cpu::kPoints};
  }

  // Transforms `weight` into `to`, which has that shape.
  PackedWeights(const Tensor& weight, float* to, const Context& context);
  // Throws Error unless its label has this shape and the active instruction set.
  explicit PackedWeights(const Tensor& packed);

  cpu::Isa isa() const { return level_.isa; }
  const cpu::gemm::Kernel& kernel() const { return kernel_; }
  int64_t panels() const { return (outputs_ + width_ - 1) / width_; }
  int64_t channels_in(int64_t panel) const {
    return outputs_ - panel * width_ < width_ ? outputs_ - panel * width_ : width_;
  }
  // [Cin, channels_in(panel)]
  float* at(int64_t panel, int64_t point) const {
    return data_ + (panel * width_ * cpu::kPoints + point * channels_in(panel)) * inputs_;
  }

 private:
  void transform(const Tensor& weight, int64_t panel) const;
  float* label() const { return data_ + outputs_ * inputs_ * cpu::kPoints; }

  float* data_;
  int64_t outputs_;
  int64_t inputs_;
  const cpu::Level& level_ = cpu::active_level();
  const cpu::gemm::Kernel& kernel_ = cpu::gemm::choose(level_, {});
  int64_t width_ = kernel_.max_n;
};

}  // namespace latentops::ops::conv2d_3x3
