// The vector kernels for packed weights. As in the matrix layer, a kernel declares what it needs,
// and owns no memory, threads or state.
#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <string_view>

#include "cpu/dispatch.h"
#include "latentops/nonlinearity.h"
#include "weights/cpu/tiling.h"
#include "weights/formats.h"

namespace latentops::weights {

// 32 values of x, rounded to int8.
struct RoundedBlock {
  std::array<int8_t, kBlockColumns> codes;
  float scale;
  float sum;  // of the rounded values, which the weights' minima multiply
  // For each part of the weights' block, -offset * the sum of its codes. An integer sum starts from
  // this, so that the weights' codes can stay unsigned.
  std::array<int32_t, 2> corrections;
};

// Smaller blocks count as zeros, since 127 over their largest magnitude could overflow.
inline constexpr float kLeastRounded = 0x1p-120F;

// The panels that a kernel reads side by side, each a stream from memory. A task has two or four,
// and two more if its rows start inside a panel.
struct Strip {
  static constexpr int kMostPanels = 6;

  std::array<const std::byte*, kMostPanels> panels{};
  int count = 0;  // even
};

// Results are fp32 [tokens][kSumsPitch], with a column for each row of the strip.
inline constexpr int64_t kSumsPitch = int64_t{Strip::kMostPanels} * kPanelRows;

// An integer kernel may read this many RoundedBlocks past the last one.
inline constexpr int kRoundedSlack = 16;

// sums = x strip^T. They start as zeros.
struct StripJob {
  const Format& format;
  PanelLayout layout;
  const Strip& strip;
  const Strip& next;  // Its start is prefetched as `strip` ends. It may be empty.
  // RoundedBlock [blocks][tokens] for an integer kernel, and otherwise rows that are x_bytes apart.
  const void* x;
  int64_t x_bytes;
  int tokens;
  float* sums;
};
using MultiplyStrip = void (*)(const StripJob& job);

// The same for a band of neighbouring strips of a column-major weight, each of kStripRows.
struct BandJob {
  const std::byte* first;  // the band's first row, in the first column
  int64_t pitch;           // in bytes, from one column to the next
  int64_t rows;
  int64_t columns;
  const float* x;
  int64_t x_bytes;
  int tokens;
  float* sums;

  float* sums_of(int64_t strip) const { return sums + strip * tokens * kSumsPitch; }
};
using MultiplyBand = void (*)(const BandJob& job);

// Multiplies codes by rounded x. A block's integer sum is exact, and all of these kernels scale and
// add the blocks in the same way. So it makes no difference to the bits which one is chosen.
struct IntegerKernel {
  std::string_view name;
  cpu::Features needs = 0;
  int wins_from = 1;  // the fewest tokens for which it beats the kernels that are listed after it
  MultiplyStrip (*for_format)(const Format& format) = nullptr;
};

// Some rows of one panel, as [words of columns][pitch]. A word is an fp32, or a pair of bf16.
struct DecodeJob {
  const Format& format;
  PanelLayout layout;
  const std::byte* panel;
  int first_row;
  int rows;  // whole vectors
  int64_t first_block;
  int64_t blocks;
  float* to;
  int64_t pitch;
  int64_t ahead = 0;  // Unless it is 0, each block prefetches the one so many bytes after it.
  const float* x = nullptr;  // for accumulate_transposed: a value for each row
  // Otherwise the decoder of a plain weight prefetches the blocks that follow the job's.
  bool caller_prefetches = false;
};
using DecodePanel = void (*)(const DecodeJob& job);

// The part of a tensor that matches some columns of a tile's sums. Its last axis is dense.
struct Patch {
  DType type;
  std::byte* data;
  int64_t stride;  // in bytes, from one token to the next
  int64_t tokens;
  int64_t columns;
};

struct Kernels {
  // Those that this instruction set adds, the best first.
  std::span<const IntegerKernel> integer;
  // In a bf16 set it decodes to bf16, and otherwise to fp32.
  DecodePanel (*decode)(const Format& format) = nullptr;
  // For a few tokens and a float format. In a bf16 set x is bf16, and the format bf16 or fp8_block.
  MultiplyStrip (*stream)(const Format& format) = nullptr;

  // The rest are null in a bf16 set.

  // In place of `stream`, for a column-major format.
  MultiplyBand (*stream_band)(const Format& format) = nullptr;
  // These two multiply x by a weight's transpose. The first adds each row times its x to `to`,
  // which has a vector for each column. The second sums the lanes of such vectors, and clears them.
  DecodePanel (*accumulate_transposed)(const Format& format) = nullptr;
  void (*take_lane_sums)(float* vectors, int64_t count, float* to) = nullptr;
  // Block b goes to to[b * stride].
  void (*round)(const float* x, int64_t blocks, Coding coding, RoundedBlock* to,
                int64_t stride) = nullptr;
  // hidden[token][32] = silu(gate) * up. Both point into the sums. Of their 32 columns, the last 16
  // start `half` columns after the first.
  void (*gate)(const float* gate, const float* up, int64_t half, int tokens, float limit,
               float* hidden) = nullptr;
  // to = sums + bias, in `type`. The bias may be null.
  void (*store)(const float* sums, const float* bias, int64_t count, DType type,
                std::byte* to) = nullptr;
  // The same for several tokens' sums.
  void (*store_patch)(const float* sums, const float* bias, const Patch& to) = nullptr;
  // sums = patch, which is whole vectors of fp32.
  void (*copy_patch)(const Patch& patch, float* sums) = nullptr;
  // sums += patch.
  void (*add_patch)(const Patch& patch, float* sums) = nullptr;
  // sums = nonlinearity(sums + bias), in so many columns of each token.
  void (*activate)(Nonlinearity nonlinearity, const float* bias, int tokens, int64_t columns,
                   float* sums) = nullptr;
};

}  // namespace latentops::weights
