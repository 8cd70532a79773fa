// The kernel for a B that fills just one vector of AVX-512, as 16 heads do. The vector kernel would
// load a word of A for each multiply-add, and be bound by loads. This one broadcasts two
// neighbouring words at once, and multiplies them by two vectors: one has the even n and the other
// the odd, each n in two lanes. That halves the loads.
#pragma once

#include "cpu/gemm.h"
#include "cpu/gemm/pack.h"
#include "cpu/gemm/vector.h"

LATENTOPS_ISA_BEGIN

// Transposes each 2 x 2 block: (a0 a1 ...), (b0 b1 ...) become (a0 b0 ...), (a1 b1 ...). So it
// turns two rows of a panel into their even and odd n, and those back into rows.
LATENTOPS_INLINE Two transpose_pairs(Vec a, Vec b) {
  return {shuffle<0, 16, 2, 18, 4, 20, 6, 22, 8, 24, 10, 26, 12, 28, 14, 30>(a, b),
          shuffle<1, 17, 3, 19, 5, 21, 7, 23, 9, 25, 11, 27, 13, 29, 15, 31>(a, b)};
}

template <class Operand>
struct NarrowProducts {
  static constexpr int64_t kPairBytes = 2 * gemm::kWordBytes;
  static constexpr int kPairValues = kPairBytes / sizeof(Operand);
  // Pairs of A in one step. Their 16 sums hide the latency of a multiply-add.
  static constexpr int kPairs = 8;

  struct PairSums {
    Vec even{};
    Vec odd{};

    LATENTOPS_INLINE void add(const std::byte* pair, Vec even_n, Vec odd_n) {
      const Vec left = splat_two_words(pair);
      even = multiply_add<Operand>(left, even_n, even);
      odd = multiply_add<Operand>(left, odd_n, odd);
    }

    // A lane for each n: the sums of the pair's first word, and those of its second.
    LATENTOPS_INLINE Two by_word() const { return transpose_pairs(even, odd); }
  };

  static void pack_b(gemm::Strided rows, int width, int64_t k, float* to) {
    pack_b_in_lanes<Operand>(rows, width, k, to);
    for (int64_t at = 0; at < k; at += kPairValues, to += 2 * kLanes) {
      const auto [even, odd] = transpose_pairs(load(to), load(to + kLanes));
      store(to, even);
      store(to + kLanes, odd);
    }
  }

  // The two words are neighbours along k, so their sums are added at the end.
  template <int kRows>
  [[gnu::noinline]] static void nt_rows(const gemm::NtJob& job, int first, int end,
                                        PrefetchList& ahead) {
    const int64_t bytes = round_up(job.k, kPairValues) * int64_t{sizeof(Operand)};
    for (int row = first; row < end; row += kRows) {
      const std::byte* a[kRows];
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) a[r] = job.a.row(row + r);
      PairSums sums[kRows];
      const float* b = job.b;
      for (int64_t at = 0; at < bytes; at += kPairBytes, b += 2 * kLanes) {
        if (at % (kBlockSteps * kPairBytes) == 0) ahead.ask_for_a_piece();
        const Vec even = load(b);
        const Vec odd = load(b + kLanes);
#pragma GCC unroll 8
        for (int r = 0; r < kRows; ++r) sums[r].add(a[r] + at, even, odd);
      }
      float* const c = job.c.row(row);
      const bool adds = job.adds;
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
        const auto [one, other] = sums[r].by_word();
        store(c + r * kLanes, adds ? one + other + load(c + r * kLanes) : one + other);
      }
    }
  }

  static void nt(const gemm::NtJob& job, PrefetchList& ahead) {
    const auto m = static_cast<int>(round_up(job.m, kShortest));
    const int tall = m / kPairs * kPairs;
    nt_rows<kPairs>(job, 0, tall, ahead);
    if (tall < m) nt_rows<kShortest>(job, tall, m, ahead);
  }

  // The two words are neighbours along m, and so belong to two rows of C.
  template <int kCount>
  [[gnu::noinline]] static void tn_rows(const gemm::TnJob& job, int64_t first, int64_t end,
                                        PrefetchList& ahead) {
    static_assert(std::is_same_v<Operand, float>, "bf16 takes UnpackedProduct");
    const int64_t words = job.k;
    const int64_t stride = job.a_strided.stride;
    for (int64_t row = first; row < end; row += int64_t{2} * kCount) {
      PairSums sums[kCount];
      const std::byte* a = job.a_strided.data + row * gemm::kWordBytes;
      const float* b = job.b.data;
      for (int64_t word = 0; word < words; ++word, a += stride, b += kLanes) {
        if (word % kBlockSteps == 0) ahead.ask_for_a_piece();
        const auto [even, odd] = load_each_twice(b);
#pragma GCC unroll 8
        for (int i = 0; i < kCount; ++i) sums[i].add(a + i * kPairBytes, even, odd);
      }
      float* c = job.c.data + (job.first_m + row) * kLanes;
      const Vec beta = load(job.beta);
#pragma GCC unroll 8
      for (int i = 0; i < kCount; ++i, c += 2 * kLanes) {
        const auto [one, other] = sums[i].by_word();
        store(c, fma(load(c), beta, one));
        store(c + kLanes, fma(load(c + kLanes), beta, other));
      }
    }
  }

  static void tn(const gemm::TnJob& job, PrefetchList& ahead) {
    const int64_t m = round_up(job.m, kShortest);
    const int64_t tall = m - m % (int64_t{2} * kPairs);
    tn_rows<kPairs>(job, 0, tall, ahead);
    if (tall < m) tn_rows<kShortest / 2>(job, tall, m, ahead);
  }
};

LATENTOPS_ISA_END
