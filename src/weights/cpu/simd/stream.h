// The product of a few tokens with float weights, which are converted in registers as they stream
// by. A bf16 set multiplies pairs of bf16, and the others fp32.
#pragma once

#include "cpu/gemm/vector.h"
#include "weights/cpu/simd/float_blocks.h"
#include "weights/cpu/simd/lookahead.h"
#include "weights/cpu/simd/plain.h"

LATENTOPS_ISA_BEGIN

template <class T, class Operand>
struct StreamProduct {
  static constexpr bool kIsBf16 = std::is_same_v<Operand, Bf16>;
  static constexpr bool kIsFp8 = sizeof(T) == 1;
  static constexpr int kVectors = 2;
  static constexpr int kRows = kVectors * kLanes;
  static constexpr int kTokens = kAccumulators >= 16 ? 8 : 4;
  // Columns are taken in pairs, and so many pairs fill two cache lines of a panel.
  static constexpr int kPairsInStep = 4 / sizeof(T);
  static constexpr int64_t kStepBytes = 2 * kLineBytes;

  // A block of two vectors of rows, and the lines to prefetch for each. The first is null for none.
  struct Piece {
    BlockRows at[kVectors];
    const std::byte* ahead[kVectors];
  };

  // In bf16, both columns are in the first vector.
  template <class Stored>
  LATENTOPS_INLINE static Two operands_of(BlockRows at, int64_t pair) {
    return kIsBf16 ? Two{Vec(load_bf16_pairs<Stored>(at, pair)), Vec{}}
                   : load_column_pair<Stored>(at, pair);
  }

  // One or two tokens would wait for their own sums. So they have two of each, which take turns.
  template <class Stored, int kCount>
  LATENTOPS_INLINE static void add_tokens(const Piece& piece, const std::byte* x, int64_t x_bytes,
                                          float* to) {
    constexpr int kWords = kIsBf16 ? 1 : 2;  // in a pair of columns
    constexpr int kTurns = kCount <= 2 ? 2 : 1;
    Vec sums[kTurns][kCount][kVectors] = {};
    for (int64_t step = 0; step < kBlockColumns / 2 / kPairsInStep; ++step) {
      if (piece.ahead[0] != nullptr) {
        prefetch<kStepBytes>(piece.ahead[0], step * kStepBytes);
        if constexpr (kRows > kPanelRows) prefetch<kStepBytes>(piece.ahead[1], step * kStepBytes);
      }
      LATENTOPS_UNROLLED
      for (int p = 0; p < kPairsInStep; ++p) {
        const Two w[] = {operands_of<Stored>(piece.at[0], step * kPairsInStep + p),
                         operands_of<Stored>(piece.at[1], step * kPairsInStep + p)};
        LATENTOPS_UNROLLED
        for (int i = 0; i < kWords * kCount; ++i) {
          const int word = p * kWords + i / kCount;
          const std::byte* const value =
              x + i % kCount * x_bytes + (step * kPairsInStep * kWords + word) * gemm::kWordBytes;
          Vec(&sum)[kVectors] = sums[word % kTurns][i % kCount];
          sum[0] = multiply_add<Operand>(value, i < kCount ? w[0].a : w[0].b, sum[0]);
          sum[1] = multiply_add<Operand>(value, i < kCount ? w[1].a : w[1].b, sum[1]);
        }
      }
    }
    LATENTOPS_UNROLLED
    for (int v = 0; v < kVectors; ++v) {
      const Vec scale = splat(kIsFp8 ? fp8_scale(piece.at[v]) : 1);
      LATENTOPS_UNROLLED
      for (int t = 0; t < kCount; ++t) {
        float* const total = to + t * weights::kSumsPitch + v * kLanes;
        const Vec sum = kTurns == 1 ? sums[0][t][v] : sums[0][t][v] + sums[kTurns - 1][t][v];
        store(total, kIsFp8 ? fma(sum, scale, load(total)) : load(total) + sum);
      }
    }
  }

  // Takes the tokens kCount at a time, and what is left in halves of that.
  template <class Stored, int kCount>
  LATENTOPS_INLINE static void add_all(Piece& piece, const std::byte* x, int64_t x_bytes,
                                       int tokens, float* to) {
    for (; tokens >= kCount;
         tokens -= kCount, x += kCount * x_bytes, to += kCount * weights::kSumsPitch) {
      add_tokens<Stored, kCount>(piece, x, x_bytes, to);
      piece.ahead[0] = nullptr;
    }
    if constexpr (kCount > 1) add_all<Stored, kCount / 2>(piece, x, x_bytes, tokens, to);
  }

  // fp8 goes by way of L1 if it has special codes, or many tokens to share the work.
  LATENTOPS_INLINE static void add_piece(Piece& piece, int64_t block, const std::byte* x,
                                         int64_t x_bytes, int tokens, float* to) {
    if constexpr (kIsFp8) {
      if (tokens <= 4 && !has_special_codes(piece.at[0], block) &&
          !has_special_codes(piece.at[1], block)) [[likely]]
        return add_all<T, 4>(piece, x, x_bytes, tokens, to);
      WidenedFp8 widened[kVectors];
      piece.at[0] = widened[0].widen(piece.at[0], block);
      piece.at[1] = widened[1].widen(piece.at[1], block);
      add_all<Bf16, kTokens>(piece, x, x_bytes, tokens, to);
    } else {
      add_all<T, kTokens>(piece, x, x_bytes, tokens, to);
    }
  }

  static void multiply(const weights::StripJob& given) {
    const weights::StripJob job = given;  // The sums' stores cannot alias a copy.
    const unsigned rows = job.strip.count * kPanelRows;
    Lookahead ahead(job);
    for (int64_t block = 0; block < job.layout.blocks(); ++block, ahead.advance()) {
      ahead.wrap();
      const std::byte* const x =
          static_cast<const std::byte*>(job.x) + block * kBlockColumns * sizeof(Operand);
      for (unsigned row = 0; row < rows; row += kRows) {
        Piece piece{{rows_of(job, block, row), rows_of(job, block, row + kLanes)},
                    {row % kPanelRows == 0 ? ahead.in_panel(row / kPanelRows) : nullptr,
                     ahead.in_panel((row + kLanes) / kPanelRows)}};
        add_piece(piece, block, x, job.x_bytes, job.tokens, job.sums + row);
      }
    }
  }
};

inline weights::MultiplyStrip pick_stream_product(const weights::Format& format) {
#if defined(LATENTOPS_BF16_PRODUCTS)
  if (format.is_plain) return PlainProduct<Bf16, Bf16>::multiply;
  return format.floats == DType::bf16 ? StreamProduct<Bf16, Bf16>::multiply
                                      : StreamProduct<Fp8E4M3, Bf16>::multiply;
#else
  if (format.is_plain)
    return visit_float(format.floats, []<class T>(T) { return PlainProduct<T, float>::multiply; });
  return visit_floats(format, []<class T>(T) { return StreamProduct<T, float>::multiply; });
#endif
}

LATENTOPS_ISA_END
