// A softmax over tokens for each channel apart, in two passes over the tokens.
#pragma once

#include <cstdint>

namespace latentops::cpu {

// Each pointer is to a row of fp32, padded to `width`, which is a padded_width().
struct PoolJob {
  int64_t width = 0;
  float* values = nullptr;  // of one token, as are the next two
  float* gates = nullptr;
  float* bias = nullptr;
  float* largest = nullptr;  // gate + bias, over the tokens
  float* weights = nullptr;  // the sum of exp(gate + bias - largest)
  float* total = nullptr;    // the same times the values
};

struct PoolKernels {
  void (*raise_largest)(const PoolJob& job);
  void (*add_token)(const PoolJob& job);
};

}  // namespace latentops::cpu
