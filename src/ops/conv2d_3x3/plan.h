// How a call is cut up. Tiles and output channels go in blocks, which the workers share. Input
// channels go in slices.
#pragma once

#include <algorithm>

#include "core/interrupt.h"
#include "cpu/gemm.h"
#include "ops/conv2d_3x3/op.h"
#include "ops/conv2d_3x3/packed.h"
#include "rows/cpu/float_rows.h"

namespace latentops::ops::conv2d_3x3 {

// Winograd's tiles are multiplied in steps of this, which is the fp32 matrix kernel's `mr`. It is
// fastest on multiples of its tallest micro-kernel.
inline constexpr int kTileStep = 4;
inline constexpr int kBestTileStep = 12;

// The input channels of a slice. Its transformed weights for a panel take at most 576 KiB, and stay
// in L2. Packed weights are summed in the same slices, and so give the same bits.
inline constexpr int64_t kSliceDepth = 128;

// A pitch of an odd number of cache lines spreads rows over all of a cache's sets.
inline int64_t spread(int64_t floats) {
  return (ceil_div(floats, cpu::gemm::kMaxLanes) | 1) * cpu::gemm::kMaxLanes;
}

// Its sizes suit any form and instruction set, as the set may change once a workspace is sized.
struct Plan {
  Plan(const Args& given, const Context& context, Arena& arena)
      : args(given),
        inputs(given.x.shape[3]),
        outputs(given.weight.shape[0]),
        tiles(tiles_of(given)),
        // Weights that are not packed are prepared again for each block, so theirs are larger.
        block(std::min(context.tiles[0] * (is_packed(given.weight) ? 2 : 3) / 2,
                       round_up(tiles, kTileStep))),
        channels(std::min(context.tiles[1], round_up(outputs, cpu::gemm::kMaxPanel))),
        bias(arena.take<float>(cpu::padded_width(outputs))),
        zeros(arena.take<float>(inputs)) {
    // Fewer multiplications are done sooner than another thread could be woken for them.
    constexpr double kCostPerWorker = 2e6;
    const double cost = static_cast<double>(tiles) *
                        static_cast<double>((inputs + 16) * (outputs + 16) * conv::kPoints);
    const auto workers =
        static_cast<int64_t>(std::clamp<double>(cost / kCostPerWorker, 1, context.threads));
    const int64_t panels = ceil_div(outputs, cpu::gemm::kMaxPanel);
    // Each worker that shares the tiles reads all the weights, so few tiles are shared by channels.
    by_tiles = std::clamp<int64_t>(tiles / context.tiles[0], 1, workers);
    by_channels = std::min(workers / by_tiles, panels);
    if (by_tiles * by_channels < workers && by_channels == panels)
      by_tiles = std::min(workers / by_channels, ceil_div(tiles, kTileStep));
  }

  int workers() const { return static_cast<int>(by_tiles * by_channels); }
  bool is_direct() const { return form != conv::Form::winograd; }

  int64_t slices() const { return ceil_div(inputs, kSliceDepth); }
  int64_t inputs_in(int64_t slice) const {
    return std::min(inputs - slice * kSliceDepth, kSliceDepth);
  }
  // With the zeros that the matrix kernel reads after them.
  int64_t depth_of(int64_t slice) const { return round_up(inputs_in(slice), gemm->kr); }
  int64_t words_in(int64_t slice) const {
    return depth_of(slice) * size_of(gemm->operand) / cpu::gemm::kWordBytes;
  }

  int64_t channels_in(int64_t panel) const {
    return std::min<int64_t>(outputs - panel * gemm->max_n, gemm->max_n);
  }
  int width_of(int64_t panel) const {
    return static_cast<int>(round_up(channels_in(panel), gemm->nr));
  }

  const Args& args;
  int64_t inputs;
  int64_t outputs;
  int64_t tiles;
  int64_t block;     // of tiles
  int64_t channels;  // in a block
  float* bias;
  float* zeros;  // a pixel outside the image
  int64_t by_tiles;
  int64_t by_channels;
  InterruptCheck check_interrupt;

  // These are set only for a run.
  conv::Form form = conv::Form::winograd;
  const cpu::gemm::Kernel* gemm = nullptr;
  const conv::Kernels* kernels = nullptr;
  const PackedWeights* packed = nullptr;
};

}  // namespace latentops::ops::conv2d_3x3
