// The kernel for many n on vector units. n lies in the lanes, and each word of A is broadcast
// against a row of B: an outer product, as in BLIS. So A needs no packing, and no size of m or k
// wastes lanes. It multiplies fp32, or pairs of bf16 with AVX-512's dot instruction.
#pragma once

#include <algorithm>

#include "cpu/gemm.h"
#include "cpu/simd/simd.h"

LATENTOPS_ISA_BEGIN

// The accumulators, one row of B and a broadcast word of A fill the registers.
#if defined(__aarch64__)
inline constexpr int kAccumulators = 24;
inline constexpr int kPanelVectors = 4;
#elif LATENTOPS_VECTOR_BYTES == 64
inline constexpr int kAccumulators = 24;
inline constexpr int kPanelVectors = 2;
#else
inline constexpr int kAccumulators = LATENTOPS_VECTOR_BYTES == 32 ? 12 : 8;
inline constexpr int kPanelVectors = 2;
#endif

// A micro-kernel takes as many rows of C as it has accumulators for, but at most 12: more would
// need more pointers than x86 has registers. What is left of m goes 4 rows at a time.
inline constexpr int kTallest = 12;
inline constexpr int kShortest = 4;
template <int kVectors>
inline constexpr int kRowsFor = kAccumulators >= 12 * kVectors  ? 12
                                : kAccumulators >= 6 * kVectors ? 6
                                                                : kShortest;

// The micro-kernel prefetches one piece of its list after this many steps along k.
inline constexpr int kBlockSteps = 8;

// Each lane of `left` and `right` is a word of operands.
template <class Operand>
LATENTOPS_INLINE Vec multiply_add(Vec left, Vec right, Vec sum) {
#if defined(LATENTOPS_ISA_AVX512_BF16)
  if constexpr (std::is_same_v<Operand, Bf16>) return dot_pairs(Words(right), Words(left), sum);
#endif
  return fma(left, right, sum);
}

template <class Operand>
LATENTOPS_INLINE Vec multiply_add(const std::byte* word, Vec right, Vec sum) {
  const Vec left = std::is_same_v<Operand, float> ? splat(load_as<float>(word))
                                                  : Vec(Words{} + load_as<uint32_t>(word));
  return multiply_add<Operand>(left, right, sum);
}

// The micro-kernel: sum[r] = the sum over k of the word at left.at(r, k) times row k of `right`.
// Never declare one const: GCC 16 then keeps its sums in memory, and takes 1.7 times as long.
template <class Operand, int kRows, int kVectors>
struct Product {
  Vec sum[kRows][kVectors] = {};

  template <class Left>
  LATENTOPS_INLINE void step(Left& left, const float*& right) {
    Vec row[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) row[v] = load(right + v * kLanes);
#pragma GCC unroll 12
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v)
        sum[r][v] = multiply_add<Operand>(left.at(r), row[v], sum[r][v]);
    }
    left.advance();
    right += kVectors * kLanes;
  }

  template <int kCount, class Left>
  LATENTOPS_INLINE void steps(Left& left, const float*& right) {
    step(left, right);
    if constexpr (kCount > 1) steps<kCount - 1>(left, right);
  }

  template <class Left>
  LATENTOPS_INLINE Product(Left left, const float* right, int64_t depth, PrefetchList& ahead) {
    // With 12 row pointers x86 has no register left for a loop counter, so that loop is fully
    // unrolled. Builds with sanitizers unroll nothing, as they would take minutes to compile.
#if defined(NDEBUG)
    constexpr int kUnrolled = kRows == kTallest && Left::kHasPointers ? kBlockSteps : 2;
#else
    constexpr int kUnrolled = 1;
#endif
    const float* const last_block = right + (depth & -kBlockSteps) * kVectors * kLanes;
    while (right != last_block) {
      ahead.ask_for_a_piece();
      for (int i = 0; i < kBlockSteps; i += kUnrolled) steps<kUnrolled>(left, right);
    }
    for (int64_t i = depth & (kBlockSteps - 1); i > 0; --i) step(left, right);
  }
};

// gemm_nt's A: k runs along rows that lie anywhere.
template <int kRows>
struct AlongRows {
  static constexpr bool kHasPointers = true;

  const std::byte* rows[kRows];
  int64_t offset;

  LATENTOPS_INLINE const std::byte* at(int r) const { return rows[r] + offset; }
  LATENTOPS_INLINE void advance() { offset += gemm::kWordBytes; }
};

// gemm_tn's A: k runs down neighbouring columns.
struct DownColumns {
  static constexpr bool kHasPointers = false;

  const std::byte* row;
  int64_t stride;

  LATENTOPS_INLINE const std::byte* at(int r) const { return row + r * gemm::kWordBytes; }
  LATENTOPS_INLINE void advance() { row += stride; }
};

template <class Operand, int kVectors>
struct OuterProducts {
  static constexpr int64_t kWidth = kVectors * kLanes;
  static constexpr int kTallRows = kRowsFor<kVectors>;

  static int64_t words_in(int64_t k) { return sizeof(Operand) == 2 ? (k + 1) / 2 : k; }

  template <int kRows>
  [[gnu::noinline]] static void nt_rows(const gemm::NtJob& job, int first, int end, int64_t word,
                                        int64_t words, PrefetchList& ahead) {
    const float* const b = job.b + word * kWidth;
    const bool adds = job.adds || word > 0;
    for (int64_t row = first; row < end; row += kRows) {
      AlongRows<kRows> a{{}, job.a.offset + word * gemm::kWordBytes};
#pragma GCC unroll 12
      for (int r = 0; r < kRows; ++r) a.rows[r] = job.a.list[row + r];
      Product<Operand, kRows, kVectors> product(a, b, words, ahead);
      float* const c = job.c.data + row * kWidth;
      if (adds) {
#pragma GCC unroll 24
        for (int i = 0; i < kRows * kVectors; ++i)
          store(c + i * kLanes, product.sum[i / kVectors][i % kVectors] + load(c + i * kLanes));
      } else {
#pragma GCC unroll 24
        for (int i = 0; i < kRows * kVectors; ++i)
          store(c + i * kLanes, product.sum[i / kVectors][i % kVectors]);
      }
    }
  }

  // k is cut so that 16 KiB of B stay in L1 while the rows of A pass. The cuts decide the order of
  // the sums, so `portable`, whose panels are wider on Arm, has the same ones for every width.
  static void nt(const gemm::NtJob& job, PrefetchList& ahead) {
    constexpr int64_t kBlockWords =
        kThisIsa == Isa::portable ? 256 : 16384 / gemm::kWordBytes / kWidth;
    const int64_t all_words = words_in(job.k);
    const auto m = static_cast<int>(round_up(job.m, kShortest));
    const int tall = m / kTallest * kTallest;
    for (int64_t word = 0, words = 0; word < all_words; word += words) {
      words = all_words - word <= kBlockWords * 3 / 2 ? all_words - word : kBlockWords;
      if (tall > 0) nt_rows<kTallRows>(job, 0, tall, word, words, ahead);
      if (tall < m) nt_rows<kShortest>(job, tall, m, word, words, ahead);
    }
  }

  template <int kRows>
  [[gnu::noinline]] static void tn_rows(const gemm::TnJob& job, int64_t first, int64_t end,
                                        PrefetchList& ahead) {
    for (int64_t row = first; row < end; row += kRows) {
      const DownColumns a{job.a_strided.data + row * gemm::kWordBytes, job.a_strided.stride};
      Product<Operand, kRows, kVectors> product(a, job.b.data, words_in(job.k), ahead);
      float* const c = job.c.data + (job.first_m + row) * kWidth;
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const Vec beta = load(job.beta + v * kLanes);
#pragma GCC unroll 12
        for (int r = 0; r < kRows; ++r) {
          float* to = c + r * kWidth + v * kLanes;
          store(to, fma(load(to), beta, product.sum[r][v]));
        }
      }
    }
  }

  static void tn(const gemm::TnJob& job, PrefetchList& ahead) {
    const int64_t m = round_up(job.m, kShortest);
    const int64_t tall = m / kTallest * kTallest;
    tn_rows<kTallRows>(job, 0, tall, ahead);
    tn_rows<kShortest>(job, tall, m, ahead);
  }
};

// These two pick the instance of Products that is as wide as the job's panel.
template <template <class, int> class Products, class Operand, int kVectors = kPanelVectors>
void nt_by_width(const gemm::NtJob& job, PrefetchList& ahead) {
  if (job.c.width == kVectors * kLanes) return Products<Operand, kVectors>::nt(job, ahead);
  if constexpr (kVectors > 1) nt_by_width<Products, Operand, kVectors - 1>(job, ahead);
}

template <template <class, int> class Products, class Operand, int kVectors = kPanelVectors>
void tn_by_width(const gemm::TnJob& job, PrefetchList& ahead) {
  if (job.c.width == kVectors * kLanes) return Products<Operand, kVectors>::tn(job, ahead);
  if constexpr (kVectors > 1) tn_by_width<Products, Operand, kVectors - 1>(job, ahead);
}

template <class Operand>
int64_t peak_probe(int64_t steps) {
  const volatile float unknown = 0;  // to the compiler, which must then do every step
  const float word = unknown;
  Vec sum[kAccumulators];
#pragma GCC unroll 24
  for (Vec& each : sum) each = splat(unknown);
  for (int64_t step = 0; step < steps; ++step) {
#pragma GCC unroll 24
    for (Vec& each : sum)
      each = multiply_add<Operand>(reinterpret_cast<const std::byte*>(&word), each, each);
  }
  Vec total{};
#pragma GCC unroll 24
  for (const Vec& each : sum) total += each;
  return total[0] == 0 ? steps * kAccumulators * 2 * kVectorBytes / int64_t{sizeof(Operand)} : 0;
}

LATENTOPS_ISA_END
