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
// With fewer, the workers that get one task more than the others would hold them all up.
inline constexpr int64_t kTasksPerWorker = 8;

// A worker gets at least about 6 us of work: 64 KiB of weights for a token. Memory hides the
// arithmetic of the first four tokens.
inline int workers_for_product(int64_t weight_bytes, int64_t tokens, int threads) {
  constexpr int64_t kLeastBytes = 64 << 10;
  return workers_with(kLeastBytes / std::max<int64_t>(tokens / 4, 1), weight_bytes, threads);
}

// Cuts tokens into tiles of at most `most`, which is a multiple of 4, as evenly as fours allow.
inline int tile_size(int64_t tokens, int most) {
  const int64_t tiles = std::max<int64_t>(ceil_div(tokens, most), 1);
  return static_cast<int>(std::clamp<int64_t>(round_up(ceil_div(tokens, tiles), 4), 1, std::max<int64_t>(tokens, 1)));
}

// The largest tiles, up to `most` tokens, that give each worker enough tasks. A tile of fewer than 16
// would spend too much of its time on unpacking.
inline int tile_limit(int64_t tokens, int64_t strips, int workers, int most) {
  if (workers == 1) return most;
  const int64_t tiles = ceil_div(kTasksPerWorker * workers, std::max<int64_t>(strips, 1));
  return static_cast<int>(std::clamp<int64_t>(tokens / tiles / 4 * 4, 16, most));
}

// Whole strips, or halves if those would be too few. Each of the `tiles` meets every strip.
inline int strip_rows(int64_t rows, int64_t tiles, int workers) {
  const bool are_enough = workers == 1 || ceil_div(rows, kStripRows) * tiles >= kTasksPerWorker * workers;
  return are_enough ? kStripRows : kStripRows / 2;
}

}  // namespace latentops::weights
