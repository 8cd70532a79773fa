// How products are cut into tasks, each a tile of tokens by a strip of rows. No choice here changes
// a result's bits.
#pragma once

#include <algorithm>
#include <cstdint>

#include "latentops/loops.h"
#include "weights/formats.h"

namespace latentops::weights {

// More tokens go in several waves, which bounds the workspace.
inline constexpr int64_t kWaveTokens = 2048;
inline constexpr int kStripRows = 4 * kPanelRows;
// A smaller tile would spend too much of its time on unpacking.
inline constexpr int kLeastTileLimit = 16;
// With fewer, the workers that get one task more than the others would hold them all up.
inline constexpr int64_t kTasksPerWorker = 8;

// A worker gets at least about 6 us of work: 64 KiB of weights for a token. Memory hides the
// arithmetic of the first four tokens.
inline int workers_for_product(int64_t weight_bytes, int64_t tokens, int threads) {
  constexpr int64_t kLeastBytes = 64 << 10;
  return workers_with(kLeastBytes / std::max<int64_t>(tokens / 4, 1), weight_bytes, threads);
}

inline bool is_memory_bound(int tokens) { return tokens <= 32; }

// Cuts tokens into tiles of at most `most`, which is a multiple of 4, as evenly as fours allow.
// Kernels take tokens in fours, and sum the odd ones in another order: those are thus always the
// same ones.
inline int tile_size(int64_t tokens, int most) {
  const int64_t tiles = std::max<int64_t>(ceil_div(tokens, most), 1);
  return static_cast<int>(
      std::clamp<int64_t>(round_up(ceil_div(tokens, tiles), 4), 1, std::max<int64_t>(tokens, 1)));
}

// The largest tiles, up to `most` tokens, that give each worker enough tasks.
inline int tile_limit(int64_t tokens, int64_t strips, int workers, int most) {
  if (workers == 1) return most;
  const int64_t tiles = ceil_div(kTasksPerWorker * workers, std::max<int64_t>(strips, 1));
  return static_cast<int>(std::clamp<int64_t>(tokens / tiles / 4 * 4, kLeastTileLimit, most));
}

// Cuts rows into strips. A strip is four panels, or two if that would leave the workers too few.
//
// With few tokens memory is the limit, and it is fastest in long streams: Zen 5 reads a fifth less
// if they jump at each panel's end. So the rows are then cut in half, and a strip takes the next
// panel from each half in turn. With many tokens its panels are neighbours.
class Strips {
 public:
  struct Run {
    int64_t first_row;
    int64_t rows;  // 0 past the end
  };

  Strips() = default;
  // Each of the `tiles` meets every strip.
  Strips(int64_t rows, int64_t tiles, int workers)
      : rows_(rows),
        panels_(workers == 1 || ceil_div(rows, kStripRows) * tiles >= kTasksPerWorker * workers
                    ? 4
                    : 2),
        count_(ceil_div(rows, int64_t{panels_} * kPanelRows)) {}

  int64_t count() const { return count_; }
  // How many runs of rows a strip has, for a tile of so many tokens.
  int runs(int tokens) const { return is_memory_bound(tokens) ? panels_ : 1; }
  Run run(int64_t strip, int runs, int number) const {
    const int64_t panel =
        runs == 1 ? strip * panels_ : (number % 2 * count_ + strip) * (panels_ / 2) + number / 2;
    return {panel * kPanelRows, std::clamp<int64_t>(rows_ - panel * kPanelRows, 0,
                                                    int64_t{runs == 1 ? panels_ : 1} * kPanelRows)};
  }

 private:
  int64_t rows_ = 0;
  int panels_ = 4;
  int64_t count_ = 0;
};

}  // namespace latentops::weights
