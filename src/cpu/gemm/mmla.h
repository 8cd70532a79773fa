// The kernel for Arm's BFMMLA, which adds the product of a 2 x 4 and a 4 x 2 matrix of bf16 to a
// 2 x 2 matrix of fp32. A register of either operand holds two of m or n, each with four of k.
#pragma once

#include "cpu/gemm/pack.h"
#include "cpu/gemm/vector.h"

LATENTOPS_ISA_BEGIN

// From [k / 2][n][2] to [k / 4][n][4]. `from` and `to` may be the same.
inline void pairs_to_quads(const float* from, int width, int64_t k, float* to) {
  for (int64_t at = 0; at < k; at += 4, from += 2 * int64_t{width}, to += 2 * int64_t{width}) {
    Zipped quads[kPanelVectors];
    for (int v = 0; v < width / kLanes; ++v)
      quads[v] = zip(load_as<Words>(from + v * kLanes), load_as<Words>(from + width + v * kLanes));
    std::memcpy(to, quads, sizeof(float) * 2 * width);
  }
}

inline void pack_b_in_quads(gemm::Strided rows, int width, int64_t k, float* to) {
  pack_b_in_lanes<Bf16>(rows, width, k, to);
  pairs_to_quads(to, width, k, to);
}

template <class Operand, int kVectors>
struct MmlaProducts {
  static constexpr int64_t kWidth = kVectors * kLanes;
  static constexpr int kTallRows = kRowsFor<kVectors>;
  static constexpr int64_t kQuadBytes = 4 * sizeof(Operand);

  // The micro-kernel. a_of(pair, step) is that step's four k of rows 2 * pair and 2 * pair + 1, and
  // finish(row, v, sums) gets each vector of the result.
  template <int kRows, class A, class Finish>
  LATENTOPS_INLINE static void multiply(A a_of, const float* b, int64_t steps, PrefetchList& ahead,
                                        Finish finish) {
    Vec sum[kRows / 2][2 * kVectors] = {};
    for (int64_t step = 0; step < steps; ++step, b += 2 * kWidth) {
      if (step % 4 == 0) ahead.ask_for_a_piece();
      Packed a[kRows / 2];
#pragma GCC unroll 6
      for (int pair = 0; pair < kRows / 2; ++pair) a[pair] = a_of(pair, step);
#pragma GCC unroll 8
      for (int j = 0; j < 2 * kVectors; ++j) {
        const auto columns = load_as<Packed>(b + j * kLanes);
#pragma GCC unroll 6
        for (int pair = 0; pair < kRows / 2; ++pair)
          sum[pair][j] = bfmmla(a[pair], columns, sum[pair][j]);
      }
    }
    // Two neighbouring 2 x 2 results are a vector of each of two rows.
#pragma GCC unroll 6
    for (int pair = 0; pair < kRows / 2; ++pair) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const Zipped rows = zip(Packed(sum[pair][2 * v]), Packed(sum[pair][2 * v + 1]));
        finish(2 * pair, v, Vec(rows.low));
        finish(2 * pair + 1, v, Vec(rows.high));
      }
    }
  }

  template <int kRows>
  [[gnu::noinline]] static void nt_rows(const gemm::NtJob& job, int first, int end,
                                        PrefetchList& ahead) {
    for (int row = first; row < end; row += kRows) {
      const std::byte* a[kRows];
#pragma GCC unroll 12
      for (int r = 0; r < kRows; ++r) a[r] = job.a.row(row + r);
      float* const c = job.c.row(row);
      const bool adds = job.adds;
      multiply<kRows>(
          [&](int pair, int64_t step) {
            return Packed{load_as<long long>(a[2 * pair] + step * kQuadBytes),
                          load_as<long long>(a[2 * pair + 1] + step * kQuadBytes)};
          },
          job.b, ceil_div(job.k, 4), ahead,
          [&](int r, int v, Vec sums) {
            float* const to = c + r * kWidth + v * kLanes;
            store(to, adds ? sums + load(to) : sums);
          });
    }
  }

  static void nt(const gemm::NtJob& job, PrefetchList& ahead) {
    const auto m = static_cast<int>(round_up(job.m, kShortest));
    const int tall = m / kTallest * kTallest;
    nt_rows<kTallRows>(job, 0, tall, ahead);
    nt_rows<kShortest>(job, tall, m, ahead);
  }

  template <int kRows>
  [[gnu::noinline]] static void tn_rows(const gemm::TnJob& job, const float* b, int64_t first,
                                        int64_t end, PrefetchList& ahead) {
    for (int64_t row = first; row < end; row += kRows) {
      const std::byte* const a = job.a_strided.data + row * kQuadBytes;
      const int64_t stride = job.a_strided.stride;
      const float* const beta = job.beta;
      float* const c = job.c.data + (job.first_m + row) * kWidth;
      multiply<kRows>(
          [&](int pair, int64_t step) {
            return load_as<Packed>(a + step * stride + pair * kVectorBytes);
          },
          b, ceil_div(job.k, 4), ahead,
          [&](int r, int v, Vec sums) {
            float* const to = c + r * kWidth + v * kLanes;
            store(to, fma(load(to), load(beta + v * kLanes), sums));
          });
    }
  }

  static void tn(const gemm::TnJob& job, PrefetchList& ahead) {
    float b[gemm::kMaxTnDepth / 2 * kWidth];
    pairs_to_quads(job.b.data, kWidth, job.k, b);
    const int64_t m = round_up(job.m, kShortest);
    const int64_t tall = m / kTallest * kTallest;
    tn_rows<kTallRows>(job, b, 0, tall, ahead);
    tn_rows<kShortest>(job, b, tall, m, ahead);
  }
};

// Its sums are zeros, which take as long as any other values.
inline int64_t mmla_peak_probe(int64_t steps) {
  const volatile float unknown = 0;  // to the compiler, which must then do every step
  const auto operand = Packed(splat(unknown));
  Vec sum[kAccumulators];
#pragma GCC unroll 24
  for (Vec& each : sum) each = splat(unknown);
  for (int64_t step = 0; step < steps; ++step) {
#pragma GCC unroll 24
    for (Vec& each : sum) each = bfmmla(operand, operand, each);
  }
  Vec total{};
#pragma GCC unroll 24
  for (const Vec& each : sum) total += each;
  return total[0] == 0 ? steps * kAccumulators * 2 * (2 * 2 * 4) : 0;
}

LATENTOPS_ISA_END
