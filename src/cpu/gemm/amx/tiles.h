// AMX's instructions. There are eight tile registers, each of up to 16 rows of 64 bytes.
//
// The compilers' intrinsics are not used. GCC 11 and 12 do not declare the memory that those read,
// and at -O2 they delete the stores that fill it. Here every instruction clobbers memory, and
// tests/cpp/amx_test.cc runs what each compiler makes of that.
#pragma once

#include <array>
#include <cstdint>

namespace latentops::cpu {

inline constexpr int kTileRows = 16;
inline constexpr int64_t kTileRowBytes = 64;

// The operand of ldtilecfg.
struct alignas(64) TileConfig {
  uint8_t palette = 1;
  uint8_t start_row = 0;
  std::array<uint8_t, 14> reserved{};
  std::array<uint16_t, 16> row_bytes{};
  std::array<uint8_t, 16> rows{};
};
static_assert(sizeof(TileConfig) == 64);

[[gnu::always_inline]] inline void tile_configure(const void* config) {
  asm volatile("ldtilecfg (%0)" : : "r"(config) : "memory");
}

[[gnu::always_inline]] inline void tile_release() { asm volatile("tilerelease" : : : "memory"); }

template <int kTile>
[[gnu::always_inline]] inline void tile_zero() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTile) : "memory");
}

// kStreams says that the data is not needed again soon, so that it pushes less out of L1.
template <int kTile, bool kStreams = false>
[[gnu::always_inline]] inline void tile_load(const void* from, int64_t stride) {
  if constexpr (kStreams)
    asm volatile("tileloaddt1 (%1,%2,1), %%tmm%c0"
                 :
                 : "i"(kTile), "r"(from), "r"(stride)
                 : "memory");
  else
    asm volatile("tileloadd (%1,%2,1), %%tmm%c0" : : "i"(kTile), "r"(from), "r"(stride) : "memory");
}

template <int kTile>
[[gnu::always_inline]] inline void tile_store(void* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c0, (%1,%2,1)" : : "i"(kTile), "r"(to), "r"(stride) : "memory");
}

// c[i][j] += the sum over words w of the dot product of the bf16 pairs left[i][w] and right[w][j].
template <int kC, int kLeft, int kRight>
[[gnu::always_inline]] inline void tile_dot() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0"
               :
               : "i"(kC), "i"(kLeft), "i"(kRight)
               : "memory");
}

// The same with four signed bytes in a word, and int32 sums.
template <int kC, int kLeft, int kRight>
[[gnu::always_inline]] inline void tile_dot_bytes() {
  asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0"
               :
               : "i"(kC), "i"(kLeft), "i"(kRight)
               : "memory");
}

}  // namespace latentops::cpu
