// The registry's side of latentops/tiling.h.
#pragma once

#include <array>
#include <cstdint>

#include "latentops/registry.h"

namespace latentops {

// Gives a new operator the sizes that have been chosen under its name.
void adopt_tiles(const Operator& op);

// Puts the process's setting in place of each 0, and checks the rest.
void complete_tiles(const Operator& op, std::array<int64_t, kMaxTiles>& sizes);

}  // namespace latentops
