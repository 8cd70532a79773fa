// The transforms of Winograd's F(4x4, 3x3), at the points 0, 1, -1, 2, -2 and infinity.
//
// A tile of 4 x 4 results comes from 6 x 6 pixels. Both those and the weights are transformed to 36
// values, which are multiplied point by point and summed over the input channels. That is 36 matrix
// products, with a quarter of the direct form's multiplications. Channels lie in the lanes.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "cpu/dispatch.h"
#include "latentops/nonlinearity.h"
#include "latentops/tensor.h"

namespace latentops::cpu {

inline constexpr int kTileSide = 4;
inline constexpr int kPatchSide = 6;
inline constexpr int64_t kPoints = int64_t{kPatchSide} * kPatchSide;

// Point p's channels go to to + p * stride, in whole vectors.
struct PatchJob {
  std::array<const std::byte*, kPoints> pixels{};
  int64_t channels = 0;
  float* to = nullptr;
  int64_t stride = 0;
};

// The reverse, for at most a panel of channels, and then the epilogue. A null pixel is left out.
struct TileJob {
  const float* from = nullptr;
  int64_t stride = 0;
  const float* bias = nullptr;
  std::array<std::byte*, size_t{kTileSide} * kTileSide> pixels{};
  std::array<std::byte*, size_t{kTileSide} * kTileSide> residuals{};  // all null if there is none
  int64_t residual_stride = 1;  // from one channel to the next
  int64_t first = 0;            // channel of the pixels
  int64_t channels = 0;
  Nonlinearity nonlinearity = Nonlinearity::none;
};

// Nine rows of kMaxPanel taps become 36 rows of `channels` values.
struct TapsJob {
  const float* taps = nullptr;
  int64_t channels = 0;
  float* to = nullptr;
  int64_t stride = 0;
};

using TransformPatch = void (*)(const PatchJob& job);
using TransformTile = void (*)(const TileJob& job);

struct WinogradKernels {
  TransformPatch (*patch)(DType type);
  TransformTile (*tile)(DType type);
  void (*taps)(const TapsJob& job);
};

}  // namespace latentops::cpu
