// The packers, which put operands in the order in which a kernel reads them.
#pragma once

#include "cpu/gemm.h"
#include "cpu/simd/transpose.h"

LATENTOPS_ISA_BEGIN

// B as [words of k][n]: a vector holds the same word of several n.
template <class Operand>
void pack_b_in_lanes(gemm::Strided rows, int width, int64_t k, float* to) {
  const int64_t words = ceil_div(k * int64_t{sizeof(Operand)}, gemm::kWordBytes);
  transpose_words(reinterpret_cast<const float*>(rows.data), rows.stride / gemm::kWordBytes, width,
                  words, to, width);
}

struct Zipped {
  Packed low;
  Packed high;
};

template <class Vector, int... kEach>
LATENTOPS_INLINE Zipped zip(Vector a, Vector b, std::integer_sequence<int, kEach...> /*each*/) {
  constexpr int kCount = sizeof...(kEach);
  return {Packed(shuffle<(kEach / 2 + kEach % 2 * kCount)...>(a, b)),
          Packed(shuffle<((kCount + kEach) / 2 + kEach % 2 * kCount)...>(a, b))};
}

// One vector at a time: GCC would copy the whole struct by way of the stack.
LATENTOPS_INLINE void store_zipped(std::byte* to, Zipped both) {
  store(to, both.low);
  store(to + kVectorBytes, both.high);
}

// The elements of a and b in turn: a[0], b[0], a[1], b[1], and so on.
template <class Vector>
LATENTOPS_INLINE Zipped zip(Vector a, Vector b) {
  return zip(a, b, std::make_integer_sequence<int, sizeof a / sizeof a[0]>{});
}

// A of bf16 as [k / kRows][m][kRows], since the instructions multiply kRows neighbours along k at
// once. k is padded with zeros to a multiple of kDepthStep.
template <int kRows, int kDepthStep>
struct Interleave {
  template <class End>
  LATENTOPS_INLINE static void step(const Bf16* const (&rows)[kRows], int64_t at, End end,
                                    std::byte* packed) {
    std::byte* const to = packed + at * kRows * sizeof(Bf16);
    const Zipped first =
        zip(Shorts(load_bits(rows[0], at, end)), Shorts(load_bits(rows[1], at, end)));
    if constexpr (kRows == 2) {
      store_zipped(to, first);
    } else {
      const Zipped second =
          zip(Shorts(load_bits(rows[2], at, end)), Shorts(load_bits(rows[3], at, end)));
      store_zipped(to, zip(Words(first.low), Words(second.low)));
      store_zipped(to + sizeof first, zip(Words(first.high), Words(second.high)));
    }
  }

  static gemm::Strided pack(const gemm::Rows& a, int k, int64_t m, std::byte* packed,
                            PrefetchList& shared) {
    PrefetchList ahead = shared;  // a copy stays in registers
    const int64_t stride = gemm::packed_a_stride(m, kRows);
    std::byte* to = packed;
    for (int first = 0; first < round_up(k, kDepthStep); first += kRows, to += stride) {
      const Bf16* rows[kRows];
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) rows[r] = reinterpret_cast<const Bf16*>(a.row(first + r));
      int64_t at = 0;
      ahead.ask_for_a_piece();
      for (; at + 2 * kLanes <= m; at += 2 * kLanes) step(rows, at, Whole{}, to);
      if (at < m) step(rows, at, m, to);
    }
    shared = ahead;
    return {packed, stride};
  }
};

LATENTOPS_ISA_END
