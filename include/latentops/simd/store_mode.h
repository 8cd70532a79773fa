// How vectors go to memory. Code outside the vector layer chooses; memory.h does it.
#pragma once

#include <cstdint>

namespace latentops::cpu {

inline constexpr int64_t kLineBytes = 64;
// A row may be stored as chunks of this size that lie apart.
inline constexpr int64_t kChunkBytes = 32;

enum class StoreMode {
  cached,
  stream,     // past the CPU's caches; every vector's address is aligned
  stream_16,  // the same in 16-byte pieces, which is all the alignment that NumPy gives
};

}  // namespace latentops::cpu
