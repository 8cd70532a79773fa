// The integer product on AMX. A block's unpacked codes are a right tile as they stand, and 16
// tokens' rounded x are a left one.
//
// Each block has its own scales, so the tile unit can sum only one block at a time. Its sums go
// through memory to the vector unit, which scales those of one step while the tiles do the next.
#pragma once

#include <algorithm>

#include "cpu/gemm/amx/tiles.h"
#include "weights/cpu/simd/integer.h"

LATENTOPS_ISA_BEGIN

template <Coding kCoding>
class TileProduct {
 public:
  static void multiply(const weights::StripJob& job) {
    configure();
    TileProduct product;
    Lookahead ahead(job);
    const unsigned rows = job.strip.count * kPanelRows;
    for (int64_t block = 0; block < job.layout.blocks(); ++block, ahead.advance()) {
      ahead.wrap();
      for (unsigned row = 0; row < rows; row += 2 * kPanelRows) {
        prefetch_blocks<kCoding, 2 * kPanelRows>(ahead, row);
        product.add_block(job, block, row);
      }
    }
    product.steps_[product.turn_ ^ 1].scale();
    tile_release();
  }

 private:
  static constexpr int kPartWords = weights::kBlockWords / kCoding.parts;
  static_assert(weights::kRoundedSlack >= kTileRows);

  // Up to 16 tokens by two panels, over one part of a block.
  struct Step {
    Ints sums[2][kTileRows];
    BlockScales<kCoding> scales[2];
    const RoundedBlock* x;
    float* to;
    int part;
    int tokens = 0;

    LATENTOPS_INLINE void scale() const {
      if (tokens == 0) return;  // before the first step
      const BlockScales<kCoding> kept[] = {scales[0], scales[1]};
      const RoundedBlock* token = x;
      float* row = to;
      for (int t = 0, count = tokens; t < count; ++t, ++token, row += weights::kSumsPitch) {
        const float x_scale = token->scale;
        const float x_sum = token->sum;
        add_scaled(sums[0][t], kept[0], kCoding.parts == 1 ? 0 : part, x_scale, x_sum, row);
        add_scaled(sums[1][t], kept[1], kCoding.parts == 1 ? 0 : part, x_scale, x_sum,
                   row + kLanes);
      }
    }
  };

  // Tiles 0 to 3 are sums, 4 and 5 are x, and 6 and 7 are the two panels. Tiles are not renamed, so
  // the steps take turns with the first six.
  static void configure() {
    TileConfig config;
    config.rows = {kTileRows, kTileRows, kTileRows,  kTileRows,
                   kTileRows, kTileRows, kPartWords, kPartWords};
    config.row_bytes = {64, 64, 64, 64, 4 * kPartWords, 4 * kPartWords, 64, 64};
    tile_configure(&config);
  }

  template <int kTurn>
  LATENTOPS_INLINE static void sum_in_tiles(Step& step) {
    tile_zero<2 * kTurn>();
    tile_zero<2 * kTurn + 1>();
    tile_load<4 + kTurn>(&step.x->codes[step.part * 4 * kPartWords], sizeof(RoundedBlock));
    tile_dot_bytes<2 * kTurn, 4 + kTurn, 6>();
    tile_dot_bytes<2 * kTurn + 1, 4 + kTurn, 7>();
    tile_store<2 * kTurn>(step.sums[0], kTileRowBytes);
    tile_store<2 * kTurn + 1>(step.sums[1], kTileRowBytes);
  }

  LATENTOPS_INLINE void add_block(const weights::StripJob& job, int64_t block, unsigned row) {
    Bytes codes[2][weights::kBlockWords];
    BlockScales<kCoding> scales[2];
    LATENTOPS_UNROLLED
    for (int panel = 0; panel < 2; ++panel) {
      const BlockRows at = rows_of(job, block, row + panel * kPanelRows);
      scales[panel].read(job.format.scales, at);
      LATENTOPS_UNROLLED
      for (int word = 0; word < weights::kBlockWords; ++word)
        codes[panel][word] = Bytes(load_codes<kCoding>(at, word)) - uint8_t{kCoding.offset};
    }
    for (int part = 0; part < kCoding.parts; ++part) {
      tile_load<6>(&codes[0][int64_t{part} * kPartWords], kTileRowBytes);
      tile_load<7>(&codes[1][int64_t{part} * kPartWords], kTileRowBytes);
      for (int first = 0; first < job.tokens; first += kTileRows) {
        Step& step = steps_[turn_];
        step.scales[0] = scales[0];
        step.scales[1] = scales[1];
        step.x = static_cast<const RoundedBlock*>(job.x) + block * job.tokens + first;
        step.to = job.sums + first * weights::kSumsPitch + row;
        step.part = part;
        step.tokens = std::min(job.tokens - first, kTileRows);
        turn_ == 0 ? sum_in_tiles<0>(step) : sum_in_tiles<1>(step);
        turn_ ^= 1;
        steps_[turn_].scale();
      }
    }
  }

  Step steps_[2];
  int turn_ = 0;
};

inline weights::MultiplyStrip pick_tile_product(const weights::Format& format) {
  return visit_coding<weights::MultiplyStrip>(
      format, []<Coding kCoding>() { return TileProduct<kCoding>::multiply; });
}

LATENTOPS_ISA_END
