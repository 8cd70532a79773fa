// What the convolution does around its matrix products. Channels lie in the lanes.
//
// A tile of 4 x 4 results comes from a patch of 6 x 6 pixels, in one of two ways:
//
//   Winograd's F(4x4, 3x3)  transforms both the patch and the weights to 36 points, which are
//                           multiplied point by point and summed over the input channels. That is
//                           36 products, with a quarter of the direct form's multiplications.
//   The direct form         copies the patch. Three neighbouring pixels are then one row of A, for
//                           one row of three taps. That is 3 products, which add to the same sums.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "cpu/dispatch.h"
#include "latentops/nonlinearity.h"
#include "latentops/tensor.h"

namespace latentops::cpu::conv {

inline constexpr int kTaps = 9;
inline constexpr int kTileSide = 4;
inline constexpr int kTilePixels = kTileSide * kTileSide;
inline constexpr int kPatchSide = 6;
inline constexpr int64_t kPoints = int64_t{kPatchSide} * kPatchSide;

// The first two multiply in fp32.
enum class Form : uint8_t { winograd, direct, direct_bf16 };

// Makes A of channels [first, first + channels) of a patch. It stores whole vectors.
struct PatchJob {
  Form form = Form::winograd;
  std::array<const std::byte*, kPoints> pixels{};
  int64_t ahead = 0;  // bytes from a pixel to the next patch's, which is prefetched
  int64_t first = 0;
  int64_t channels = 0;
  float* to = nullptr;
  int64_t stride = 0;  // in words, from one point to the next, or from one row of the patch
  int64_t depth = 0;   // The direct forms pad each pixel with zeros to this many channels.
};

// Makes B, which is [points or taps][inputs][width] in words, of a panel of the weights.
struct TapsJob {
  Form form = Form::winograd;
  const Tensor* weight = nullptr;  // [Cout, Cin, 3, 3]
  int64_t first_output = 0;
  int64_t outputs = 0;
  int64_t first_input = 0;
  int64_t inputs = 0;  // Those past Cin are zeros.
  float* to = nullptr;
  int64_t width = 0;   // `outputs`, or that in whole vectors. Only Winograd takes the former.
  int64_t stride = 0;  // in words, from one point or tap to the next
};

// The part of an image that starts at a tile's first pixel and a panel's first channel. Strides are
// in values.
struct Window {
  std::byte* first = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  int64_t channel_stride = 0;
};

// Turns a tile's sums for one panel of channels into its results, through the epilogue.
struct TileJob {
  Form form = Form::winograd;
  const float* from = nullptr;
  int64_t stride = 0;  // from one point to the next, or from one pixel
  int64_t rows = 0;    // fewer than 4 at the image's edges
  int64_t columns = 0;
  int64_t channels = 0;
  const float* bias = nullptr;
  Window residual{};  // may be null
  Nonlinearity nonlinearity = Nonlinearity::none;
  Window out{};  // with dense channels
};

struct Kernels {
  void (*patch)(DType type, const PatchJob& job);
  void (*taps)(const TapsJob& job);
  void (*tile)(DType type, const TileJob& job);
};

}  // namespace latentops::cpu::conv
