// The product of a few tokens with float weights, which are widened in registers as they stream by.
#pragma once

#include "weights/cpu/simd/dots.h"

LATENTOPS_ISA_BEGIN

template <class T>
struct StreamProduct {
  static constexpr int kVectors = 2;
  static constexpr int kRows = kVectors * kLanes;
#if defined(__x86_64__) && LATENTOPS_VECTOR_BYTES < 64
  static constexpr int kTokens = 2;  // 16 registers
#else
  static constexpr int kTokens = 4;
#endif
  // Columns are taken in pairs, and so many pairs fill two cache lines of a panel.
  static constexpr int kPairsInStep = 4 / sizeof(T);
  static constexpr int64_t kStepBytes = 2 * kLineBytes;

  // fp8's scale. A row with a NaN in these columns gets NaN.
  LATENTOPS_INLINE static Vec scale_of(BlockRows at) {
    const auto header = load_as<weights::Fp8Header>(at.header);
    Vec scale = splat(header.scale * 256);
    if (header.rows_with_nan != 0) [[unlikely]] {
      for (int lane = 0; lane < kLanes; ++lane) {
        if ((header.rows_with_nan >> (at.row + lane) & 1) != 0) scale[lane] = NAN;
      }
    }
    return scale;
  }

  // The even and the odd columns have their own sums, which halves the chain of one token.
  template <int kCount>
  LATENTOPS_INLINE static void add_tokens(const BlockRows (&at)[kVectors], const std::byte* const (&ahead)[kVectors],
                                          const float* x, int64_t x_stride, float* to) {
    Two sums[kCount][kVectors] = {};
#pragma GCC unroll 2
    for (int64_t step = 0; step < kBlockColumns / 2 / kPairsInStep; ++step) {
      if (ahead[0] != nullptr) {
        prefetch<kStepBytes>(ahead[0], step * kStepBytes);
        if constexpr (kRows > kPanelRows) prefetch<kStepBytes>(ahead[1], step * kStepBytes);
      }
      LATENTOPS_UNROLLED
      for (int i = 0; i < kPairsInStep * kVectors; ++i) {
        const int64_t pair = step * kPairsInStep + i / kVectors;
        const Two w = load_column_pair<T>(at[i % kVectors], pair);
        LATENTOPS_UNROLLED
        for (int t = 0; t < kCount; ++t) {
          Two& sum = sums[t][i % kVectors];
          sum.a = fma(w.a, splat(x[t * x_stride + 2 * pair]), sum.a);
          sum.b = fma(w.b, splat(x[t * x_stride + 2 * pair + 1]), sum.b);
        }
      }
    }
    LATENTOPS_UNROLLED
    for (int v = 0; v < kVectors; ++v) {
      const Vec scale = sizeof(T) == 1 ? scale_of(at[v]) : Vec{};
      LATENTOPS_UNROLLED
      for (int t = 0; t < kCount; ++t) {
        float* const total = to + t * weights::kSumsPitch + v * kLanes;
        const Vec sum = sums[t][v].a + sums[t][v].b;
        store(total, sizeof(T) == 1 ? fma(sum, scale, load(total)) : load(total) + sum);
      }
    }
  }

  static void multiply(const weights::StripJob& given) {
    const weights::StripJob job = given;  // The sums' stores cannot alias a copy.
    const unsigned rows = job.strip.count * kPanelRows;
    Lookahead lookahead(job);
    for (int64_t block = 0; block < job.layout.blocks(); ++block, lookahead.advance()) {
      lookahead.wrap();
      for (unsigned row = 0; row < rows; row += kRows) {
        const BlockRows at[] = {rows_of(job, block, row), rows_of(job, block, row + kLanes)};
        const std::byte* ahead[] = {row % kPanelRows == 0 ? lookahead.in_panel(row / kPanelRows) : nullptr,
                                    lookahead.in_panel((row + kLanes) / kPanelRows)};
        for (int t = 0; t < job.tokens; ahead[0] = nullptr) {
          const float* const x = static_cast<const float*>(job.x) + t * job.x_stride + block * kBlockColumns;
          float* const to = job.sums + t * weights::kSumsPitch + row;
          if (job.tokens - t >= kTokens) {
            add_tokens<kTokens>(at, ahead, x, job.x_stride, to);
            t += kTokens;
          } else if (kTokens > 2 && job.tokens - t >= 2) {
            add_tokens<2>(at, ahead, x, job.x_stride, to);
            t += 2;
          } else {
            add_tokens<1>(at, ahead, x, job.x_stride, to);
            t += 1;
          }
        }
      }
    }
  }
};

inline weights::MultiplyStrip pick_stream_product(const weights::Format& format) {
  return visit_floats(format, []<class T>(T) { return StreamProduct<T>::multiply; });
}

LATENTOPS_ISA_END
