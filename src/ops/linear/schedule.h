// The tasks of a linear layer.
#pragma once

#include "weights/cpu/tiling.h"

namespace latentops::ops::linear {

// Tasks run through the strips of a tile, then through the tiles of a head, then through the heads.
// So a few tokens give each worker one run of rows, and many give it a few tiles that stay in L2.
struct LinearSchedule {
  // `head_bytes` is the size of one head's weights.
  LinearSchedule(int64_t all_heads, int64_t all_tokens, int64_t rows, int64_t head_bytes,
                 int most_tile_tokens, int threads)
      : heads(all_heads),
        tokens(all_tokens),
        workers(weights::workers_for_product(heads * head_bytes, tokens, threads)) {
    using namespace weights;
    tile_tokens = tile_size(
        tokens, tile_limit(tokens, heads * ceil_div(rows, kStripRows), workers, most_tile_tokens));
    tiles = ceil_div(tokens, tile_tokens);
    strips = Strips(rows, heads * tiles, workers);
    workers = workers_with(1, tasks(), workers);
  }

  int64_t tasks() const { return heads * tiles * strips.count(); }

  // The first task of a worker's share. A task costs as much as its tile has tokens.
  int64_t share_start(int worker) const {
    const int64_t head_cost = tokens * strips.count();
    const int64_t before = heads * head_cost * worker / workers;
    const int64_t tile = before % head_cost / strips.count() / tile_tokens;
    const int64_t in_tile = before % head_cost - tile * tile_tokens * strips.count();
    return (before / head_cost * tiles + tile) * strips.count() +
           in_tile / std::min<int64_t>(tile_tokens, tokens - tile * tile_tokens);
  }

  int64_t heads;
  int64_t tokens;
  int workers;
  int tile_tokens;
  int64_t tiles;
  weights::Strips strips;
};

}  // namespace latentops::ops::linear
