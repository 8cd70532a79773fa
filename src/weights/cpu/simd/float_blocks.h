// Reads one vector's rows of a block of floats.
#pragma once

#include <cmath>

#include "weights/cpu/simd/blocks.h"

LATENTOPS_ISA_BEGIN

// Columns 2 * pair and 2 * pair + 1, as a pair of bf16 in each lane.
//
// fp8 comes as a 256th of its value: its exponent and mantissa move under bf16's, and 112 is added
// to the exponent. That is wrong for the special codes. An exponent of 0 gives (1 + m / 8) 2^-15 in
// place of m / 8 * 2^-14, and NaN gives 1.875.
template <class T>
LATENTOPS_INLINE Words load_bf16_pairs(BlockRows at, int64_t pair) {
  if constexpr (std::is_same_v<T, Bf16>) return load_line(at, pair);
  const auto codes = Shorts(load_line(at, pair / 2)) << (pair % 2 == 0 ? 8 : 0);
  return Words((Shorts(SignedShorts(codes) >> 4) & 0x87f0) | 0x3800);
}

// The same in fp32.
template <class T>
LATENTOPS_INLINE Two load_column_pair(BlockRows at, int64_t pair) {
  if constexpr (std::is_same_v<T, Bf16> || std::is_same_v<T, Fp8E4M3>) {
    const Words both = load_bf16_pairs<T>(at, pair);
    return {Vec(both << 16), Vec(both & 0xffff0000)};
  } else {
    return {load_entries<T>(at.block, 2 * pair * kPanelRows + at.row),
            load_entries<T>(at.block, (2 * pair + 1) * kPanelRows + at.row)};
  }
}

// What makes up for that 256th.
LATENTOPS_INLINE float fp8_scale(BlockRows at) {
  return load_as<weights::Fp8Header>(at.header).scale * 256;
}

// `number` is the block's.
LATENTOPS_INLINE bool has_special_codes(BlockRows at, int64_t number) {
  return (load_as<weights::Fp8Header>(at.header).special_blocks >> (number & 3) & 1) != 0;
}

// One vector's rows of a block of fp8, as a block of bf16 in which the special codes are right too.
class WidenedFp8 {
 public:
  LATENTOPS_INLINE BlockRows widen(BlockRows at, int64_t number) {
    if (has_special_codes(at, number)) [[unlikely]] {
      widen_specials(at);
    } else {
#pragma GCC unroll 16
      for (int pair = 0; pair < kBlockColumns / 2; ++pair)
        store(lines_[pair], load_bf16_pairs<Fp8E4M3>(at, pair));
    }
    return {at.header, lines_[0], 0};
  }

 private:
  // The shifts read a subnormal number as v = (1 + m / 8) 2^-15. Its value is 2v - 2^-14, which is
  // below v for no other code, so the lesser of the two is always right.
  LATENTOPS_INLINE static Words mended(Vec read) {
    const auto size = Vec(Words(read) & 0x7fffffff);
    const Vec right =
        size == 1.875F ? splat(NAN) : at_most(size, fma(size, splat(2), splat(-0x1p-14F)));
    return Words(right) | (Words(read) & 0x80000000);
  }

  [[gnu::noinline]] void widen_specials(BlockRows at) {
#pragma GCC unroll 2
    for (int pair = 0; pair < kBlockColumns / 2; ++pair) {
      const Two read = load_column_pair<Fp8E4M3>(at, pair);
      store(lines_[pair], mended(read.a) >> 16 | mended(read.b));
    }
  }

  alignas(kLineBytes) std::byte lines_[kBlockColumns / 2][kWordLineBytes];
};

// Calls visitor(T{}) for the type of a float format.
template <class Visitor>
auto visit_floats(const weights::Format& format, Visitor visitor) {
  return format.floats == DType::fp8_e4m3fn ? visitor(Fp8E4M3{})
                                            : visit_float(format.floats, visitor);
}

LATENTOPS_ISA_END
