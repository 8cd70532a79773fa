// Turns torch's weights into the B of a product. That has output channels in the lanes, so a block
// of the weights is first transposed, in L1.
#pragma once

#include <algorithm>

#include "cpu/simd/transpose.h"
#include "ops/conv2d_3x3/kernels.h"
#include "ops/conv2d_3x3/winograd.h"

LATENTOPS_ISA_BEGIN

// The nine taps of kLanes input channels, in the order in which they lay in memory.
struct TapBlock {
  Vec values[conv::kTaps * kLanes];
  int64_t input_step;
  int64_t tap_step;

  LATENTOPS_INLINE Spaced<const float> of(int64_t input) const {
    return {reinterpret_cast<const float*>(values + input * input_step), tap_step * kLanes};
  }
};

// Lanes past the last output channel repeat it. Their sums are never stored.
template <class T>
void gather_taps(const Tensor& weight, int64_t output, int64_t input, TapBlock& block) {
  const Dims& strides = weight.strides;
  const int64_t inputs = std::clamp<int64_t>(weight.shape[1] - input, 0, kLanes);
  const int64_t last_lane = std::min(weight.shape[0] - output, kLanes) - 1;
  const T* const first = static_cast<const T*>(weight.data) + output * strides[0];
  const bool has_even_taps = strides[2] == 3 * strides[3];
  const bool is_contiguous = has_even_taps && strides[3] == 1 && strides[1] == conv::kTaps;
  block.input_step = is_contiguous ? conv::kTaps : 1;
  block.tap_step = is_contiguous ? 1 : kLanes;
  if (inputs == kLanes && (is_contiguous || (has_even_taps && strides[1] == 1))) {
    // Either way, an output channel has nine whole vectors.
    const int64_t step = is_contiguous ? kLanes : strides[3];
    const int64_t pitch = strides[0];
    const T* const from = first + input * strides[1];
    for (int part = 0; part < conv::kTaps; ++part) {
      Vec square[kLanes];
#pragma GCC unroll 16
      for (int64_t i = 0; i < kLanes; ++i)
        square[i] = load(from + std::min(i, last_lane) * pitch + part * step);
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) block.values[part * kLanes + i] = square[i];
    }
    return;
  }
  for (Vec& value : block.values) value = Vec{};
  for (int64_t i = 0; i < inputs; ++i) {
    for (int tap = 0; tap < conv::kTaps; ++tap) {
      const T* const from =
          first + (input + i) * strides[1] + tap / 3 * strides[2] + tap % 3 * strides[3];
      auto* const to =
          reinterpret_cast<float*>(&block.values[i * block.input_step + tap * block.tap_step]);
      for (int64_t lane = 0; lane <= last_lane; ++lane)
        to[lane] = to_float(from[lane * strides[0]]);
    }
  }
}

[[gnu::noinline]] inline void transform_taps(Spaced<const float> taps, Spaced<float> points) {
  both_ways<3, 6, of_taps>(taps, points);
}

// Of `inputs` channels, of which `lanes` output channels fit.
inline void place_taps(const conv::TapsJob& job, const TapBlock& block, int64_t inputs,
                       int64_t lanes, float* to) {
  const int64_t in_a_word = job.form == conv::Form::direct_bf16 ? 2 : 1;
  for (int64_t input = 0; input < inputs; input += in_a_word, to += job.width) {
    const Spaced<const float> taps = block.of(input);
    const Spaced<float> rows{to, job.stride};
    if (job.form == conv::Form::direct) {
      for (int i = 0; i < conv::kTaps; ++i) rows.set(i, taps.at(i));
    } else if (job.form == conv::Form::direct_bf16) {
      // They were widened from bf16, so their low halves are zeros.
      const Spaced<const float> odd = block.of(input + 1);
      for (int i = 0; i < conv::kTaps; ++i)
        rows.set(i, Vec(Words(taps.at(i)) >> 16 | Words(odd.at(i))));
    } else if (lanes >= kLanes) {
      transform_taps(taps, rows);
    } else {
      alignas(Vec) float points[conv::kPoints * kLanes];
      transform_taps(taps, {points, kLanes});
      for (int i = 0; i < conv::kPoints; ++i)
        store(to + i * job.stride, 0, lanes, load(points + i * kLanes));
    }
  }
}

inline void prepare_taps(const conv::TapsJob& job) {
  const auto gather = visit_float(job.weight->dtype, []<class T>(T) { return &gather_taps<T>; });
  const int64_t in_a_word = job.form == conv::Form::direct_bf16 ? 2 : 1;
  TapBlock block;
  for (int64_t input = 0; input < job.inputs; input += kLanes) {
    for (int64_t output = 0; output < job.outputs; output += kLanes) {
      gather(*job.weight, job.first_output + output, job.first_input + input, block);
      place_taps(job, block, std::min(job.inputs - input, kLanes), job.width - output,
                 job.to + input / in_a_word * job.width + output);
    }
  }
}

LATENTOPS_ISA_END
