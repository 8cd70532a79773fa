// Groups tokens by expert, and cuts both of an expert's products into tasks.
//
// A pair is one token with one of its experts. Pairs are sorted by expert and then by token, and
// each expert's are cut into tiles.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>

#include "core/arena.h"
#include "weights/cpu/tiling.h"

namespace latentops::ops::moe {

struct MoeSizes {
  int64_t tokens;
  int64_t top_k;
  int64_t experts;
  int64_t width;         // D
  int64_t hidden;        // I
  int64_t expert_bytes;  // of both its weights
  int most_tile_tokens;
};

struct ExpertTile {
  int64_t expert;
  int64_t first_pair;
  int size;
  int64_t batch;  // all the pairs of its expert
};

class MoeSchedule {
 public:
  static constexpr int32_t kSkipped = -1;

  // All that decides the workspace follows from the sizes alone.
  MoeSchedule(const MoeSizes& sizes, int threads, Arena& arena)
      : sizes_(sizes),
        active_(std::max<int64_t>(std::min(pairs(), sizes.experts), 1)),
        workers_(
            weights::workers_for_product(active_ * sizes.expert_bytes, pairs() / active_, threads)),
        tile_limit_(weights::tile_limit(pairs(), gate_strips(), workers_, sizes.most_tile_tokens)),
        ends_(arena.take<int32_t>(sizes.experts)),
        tiles_(arena.take<ExpertTile>(active_ + pairs() / tile_limit_)),
        pairs_(arena.take<int32_t>(pairs())),
        tile_of_(arena.take<int32_t>(pairs())) {}

  // A counting sort. expert_of(token * top_k + j) is negative for a pair to skip.
  template <class ExpertOf>
  void group(ExpertOf expert_of) {
    std::fill_n(ends_, sizes_.experts, 0);
    for (int64_t source = 0; source < pairs(); ++source) {
      if (const int64_t expert = expert_of(source); expert >= 0) ++ends_[expert];
    }
    tile_count_ = 0;
    for (int32_t expert = 0, first = 0; expert < sizes_.experts; ++expert) {
      const int32_t batch = std::exchange(ends_[expert], first);
      if (batch > 0) add_tiles(expert, first, batch);
      first += batch;
    }
    for (int32_t source = 0; source < pairs(); ++source) {
      const int64_t expert = expert_of(source);
      pairs_[source] = expert < 0 ? kSkipped : ends_[expert]++;
    }
  }

  int workers() const { return workers_; }
  int64_t pairs() const { return sizes_.tokens * sizes_.top_k; }
  int most_tile_tokens() const { return static_cast<int>(std::min<int64_t>(tile_limit_, pairs())); }
  std::span<const ExpertTile> tiles() const { return {tiles_, tile_count_}; }

  // A source is token * top_k + j.
  int32_t pair_of(int64_t source) const { return pairs_[source]; }
  const ExpertTile& tile_of(int64_t pair) const { return tiles_[tile_of_[pair]]; }

  // In both products, task t * strips + s is tile t by strip s. A strip of the first is one block
  // of the gate's rows and the same of up's.
  int64_t gate_strips() const { return ceil_div(sizes_.hidden, weights::kBlockColumns); }
  weights::Strips down_strips() const { return {sizes_.width, std::ssize(tiles()), workers_}; }

  // The first task of a worker's share. Shares cost the same, so a busy expert goes to many
  // workers.
  int64_t share_start(int64_t strips, int worker) const {
    if (tiles().empty() || worker == workers_ || strips == 0) return std::ssize(tiles()) * strips;
    const auto cost_before = [&](const ExpertTile& tile) {
      return (tile.first_pair + (&tile - tiles_) * kTileCost) * strips;
    };
    const ExpertTile& last = tiles().back();
    const int64_t before =
        (cost_before(last) + (last.size + kTileCost) * strips) * worker / workers_;
    const ExpertTile& tile = *(std::ranges::upper_bound(tiles(), before, {}, cost_before) - 1);
    return (&tile - tiles_) * strips + (before - cost_before(tile)) / (tile.size + kTileCost);
  }

  // Reading a tile's weights takes about as long as multiplying them by this many tokens.
  static constexpr int kTileCost = 4;

 private:
  void add_tiles(int64_t expert, int64_t first_pair, int64_t batch) {
    const int size = weights::tile_size(batch, tile_limit_);
    for (int64_t done = 0; done < batch; done += size) {
      const auto count = static_cast<int>(std::min<int64_t>(size, batch - done));
      std::fill_n(tile_of_ + first_pair + done, count, tile_count_);
      tiles_[tile_count_++] = {expert, first_pair + done, count, batch};
    }
  }

  MoeSizes sizes_;
  int64_t active_;  // the most experts that can have a token
  int workers_;
  int tile_limit_;
  int32_t* ends_;  // of each expert's pairs
  ExpertTile* tiles_;
  size_t tile_count_ = 0;
  int32_t* pairs_;
  int32_t* tile_of_;
};

}  // namespace latentops::ops::moe
