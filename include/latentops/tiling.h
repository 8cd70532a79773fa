// Tile sizes, for the whole process. Each is what set_tile() has chosen, or else what the tuning
// file says, or else the operator's standard. See docs/tuning.md.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "latentops/declaration.h"
#include "latentops/export.h"

namespace latentops {

struct TileSetting : Tile {
  int64_t size = 0;
  std::string_view source;  // "set", "tuned" or "standard"
};

LATENTOPS_API std::vector<TileSetting> tiling(std::string_view op);
// `size` is one of the tile's candidates, or 0 to undo this.
LATENTOPS_API void set_tile(std::string_view op, std::string_view tile, int64_t size);

// LATENTOPS_TUNING, or else a file for this machine in the user's cache folder. Empty for none.
LATENTOPS_API std::string tuning_path();
// Reads that file, if there is one. Returns a warning if it has to be ignored. Unless this is
// called first, the first call that needs a tile size reads it, and warns on standard error.
LATENTOPS_API std::string load_tuning();
// Writes an operator's present sizes to it, and keeps those of the others. Throws
// std::system_error.
LATENTOPS_API void save_tuning(std::string_view op);

}  // namespace latentops
