// The matrix micro-kernel, and the two products that use it.
#pragma once

#include <algorithm>

#include "cpu/simd/simd.h"
#include "cpu/tiles.h"

LATENTOPS_ISA_BEGIN

// The sums of a micro-kernel, one vector of each operand's row, and a broadcast fill the registers.
#if defined(__aarch64__)
inline constexpr int kSums = 24;
inline constexpr int kPanelVectors = 4;
#elif LATENTOPS_VECTOR_BYTES == 64
inline constexpr int kSums = 24;
inline constexpr int kPanelVectors = 2;
#else
inline constexpr int kSums = LATENTOPS_VECTOR_BYTES == 32 ? 12 : 8;
inline constexpr int kPanelVectors = 2;
#endif

// More than 12 rows would need more pointers than x86 has registers.
inline constexpr int kRowBlock = 12;
template <int kVectors>
inline constexpr int kRowsFor = kSums >= 12 * kVectors  ? 12
                                : kSums >= 6 * kVectors ? 6
                                                        : kRowStep;

// Steps between requests for memory.
inline constexpr int kBlockSteps = 8;

template <class Operand>
LATENTOPS_INLINE Vec multiply_add(const std::byte* word, Vec right, Vec sum) {
#if defined(LATENTOPS_BF16_DOT)
  if constexpr (std::is_same_v<Operand, Bf16>) {
    return dot_with_pair(Words(right), word, sum);
  }
#endif
  return fma(splat(load_as<float>(word)), right, sum);
}

// sum[r] = the sum over k of the word at left.at(r, k) times row k of `right`.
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
    // Twelve row pointers leave x86 no register for a count. Checked builds would compile for long.
#if defined(NDEBUG)
    constexpr int kUnrolled = kRows == kRowBlock && Left::kHasPointers ? kBlockSteps : 2;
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

// Words along rows that lie anywhere.
template <int kRows>
struct AlongRows {
  static constexpr bool kHasPointers = true;

  const std::byte* rows[kRows];
  int64_t offset;

  LATENTOPS_INLINE const std::byte* at(int r) const { return rows[r] + offset; }
  LATENTOPS_INLINE void advance() { offset += kWordBytes; }
};

// Words down neighbouring columns.
struct DownColumns {
  static constexpr bool kHasPointers = false;

  const std::byte* row;
  int64_t stride;

  LATENTOPS_INLINE const std::byte* at(int r) const { return row + r * kWordBytes; }
  LATENTOPS_INLINE void advance() { row += stride; }
};

template <class Operand, int kVectors>
struct Multiply {
  static constexpr int64_t kWidth = kVectors * kLanes;
  static constexpr int kTallRows = kRowsFor<kVectors>;

  template <int kRows>
  [[gnu::noinline]] static void score_keys(const ScoreJob& job, int first, int end, int64_t word,
                                           int64_t words, PrefetchList& ahead) {
    const float* const queries = job.queries.data + word * kWidth;
    const bool adds = job.adds || word > 0;
    for (int64_t key = first; key < end; key += kRows) {
      AlongRows<kRows> keys{{}, word * kWordBytes};
#pragma GCC unroll 12
      for (int r = 0; r < kRows; ++r) keys.rows[r] = job.keys[key + r];
      Product<Operand, kRows, kVectors> product(keys, queries, words, ahead);
      const Vec scale = splat(job.scale);
      float* const scores = job.scores.data + key * kWidth;
      if (adds) {
#pragma GCC unroll 24
        for (int i = 0; i < kRows * kVectors; ++i) {
          float* to = scores + i * kLanes;
          store(to, fma(product.sum[i / kVectors][i % kVectors], scale, load(to)));
        }
      } else {
#pragma GCC unroll 24
        for (int i = 0; i < kRows * kVectors; ++i)
          store(scores + i * kLanes, product.sum[i / kVectors][i % kVectors] * scale);
      }
    }
  }

  // A block of the queries stays in L1 while the keys pass.
  static void score(const ScoreJob& job, PrefetchList& ahead) {
    constexpr int64_t kBlockWords = 16384 / kWordBytes / kWidth;
    const int tall = job.count / kRowBlock * kRowBlock;
    for (int64_t word = 0, words = 0; word < job.words; word += words) {
      words = job.words - word <= kBlockWords * 3 / 2 ? job.words - word : kBlockWords;
      score_keys<kTallRows>(job, 0, tall, word, words, ahead);
      score_keys<kRowStep>(job, tall, job.count, word, words, ahead);
    }
  }

  template <int kRows>
  [[gnu::noinline]] static void accumulate_columns(const AccumulateJob& job, int64_t first,
                                                   int64_t end, PrefetchList& ahead) {
    for (int64_t column = first; column < end; column += kRows) {
      const DownColumns values{job.values + column * kWordBytes, job.stride};
      Product<Operand, kRows, kVectors> product(values, job.weights.data, job.depth, ahead);
      float* const out = job.out.data + column * kWidth;
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const Vec rescale = load(job.rescale + v * kLanes);
#pragma GCC unroll 12
        for (int r = 0; r < kRows; ++r) {
          float* to = out + r * kWidth + v * kLanes;
          store(to, fma(load(to), rescale, product.sum[r][v]));
        }
      }
    }
  }

  static void accumulate(const AccumulateJob& job, PrefetchList& ahead) {
    const int64_t tall = job.columns / kRowBlock * kRowBlock;
    accumulate_columns<kTallRows>(job, 0, tall, ahead);
    accumulate_columns<kRowStep>(job, tall, job.columns, ahead);
  }
};

template <class Operand, int kVectors = kPanelVectors>
void score(const ScoreJob& job, PrefetchList& ahead) {
  if (job.scores.width == kVectors * kLanes) return Multiply<Operand, kVectors>::score(job, ahead);
  if constexpr (kVectors > 1) score<Operand, kVectors - 1>(job, ahead);
}

template <class Operand, int kVectors = kPanelVectors>
void accumulate(const AccumulateJob& job, PrefetchList& ahead) {
  if (job.out.width == kVectors * kLanes)
    return Multiply<Operand, kVectors>::accumulate(job, ahead);
  if constexpr (kVectors > 1) accumulate<Operand, kVectors - 1>(job, ahead);
}

template <class Operand>
int64_t spin(int64_t steps) {
  const volatile float unknown = 0;  // to the compiler, which must then do every step
  const float word = unknown;
  Vec sum[kSums];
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
  return total[0] == 0 ? steps * kSums * 2 * kVectorBytes / int64_t{sizeof(Operand)} : 0;
}

LATENTOPS_ISA_END
