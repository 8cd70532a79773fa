// gemm_tn with the bf16 dot, for a B of one panel. The dot multiplies two neighbours along k at
// once, so two rows of A have to be interleaved. One panel would use a packed copy of A too little
// to pay for it. So A is read where it lies and interleaved in registers, with m in the lanes, and
// B's words are broadcast. C is kept as SumsInRows.
#pragma once

#include <utility>

#include "cpu/gemm.h"
#include "cpu/gemm/pack.h"
#include "cpu/gemm/vector.h"

LATENTOPS_ISA_BEGIN

struct UnpackedProduct {
  // A tile of C is 8 n by two vectors of m. Its 16 sums hide the latency of a dot.
  static constexpr int kTileN = 8;
  static constexpr int kTileM = 2 * kLanes;
  // Between prefetches. With MLA's 16 heads, the two products then ask for all of the next 96 keys.
  static constexpr int kStepsToAPiece = 6;

  // As zip, but within each quarter of the vector, which is the cheapest shuffle. `low` gets the
  // first four elements of each quarter, and `high` the last four.
  template <int... kEach>
  LATENTOPS_INLINE static Zipped zip_quarters(Shorts a, Shorts b,
                                              std::integer_sequence<int, kEach...> /*each*/) {
    return {Packed(shuffle<(kEach / 8 * 8 + kEach % 8 / 2 + kEach % 2 * kTileM)...>(a, b)),
            Packed(shuffle<(kEach / 8 * 8 + kEach % 8 / 2 + kEach % 2 * kTileM + 4)...>(a, b))};
  }

  // Puts the sums of those two back in the order of m.
  LATENTOPS_INLINE static Two in_order(Vec low, Vec high) {
    return {shuffle<0, 1, 2, 3, 16, 17, 18, 19, 4, 5, 6, 7, 20, 21, 22, 23>(low, high),
            shuffle<8, 9, 10, 11, 24, 25, 26, 27, 12, 13, 14, 15, 28, 29, 30, 31>(low, high)};
  }

  template <class End>
  LATENTOPS_INLINE static void tile(const gemm::TnJob& job, int first_n, int64_t at, End end,
                                    PrefetchList& ahead) {
    float* c = job.c.data + first_n * job.c.pitch + job.first_m + at;
    // Since the previous call, reading A has pushed C out of L1. It comes back while the tile is
    // computed.
#pragma GCC unroll 8
    for (int n = 0; n < kTileN; ++n) {
      __builtin_prefetch(c + n * job.c.pitch);
      __builtin_prefetch(c + n * job.c.pitch + kLanes);
    }
    Vec low[kTileN] = {};
    Vec high[kTileN] = {};
    const float* b = job.b.data + first_n;
    // One loop with a countdown: GCC spills the sums if the steps are unrolled.
    for (int k = 0, wait = 1; k < job.k; k += 2, b += job.b.width) {
      if (--wait == 0) {
        wait = kStepsToAPiece;
        ahead.ask_for_a_piece();
      }
      const auto* const even = reinterpret_cast<const Bf16*>(job.a.row(k));
      const auto* const odd = reinterpret_cast<const Bf16*>(job.a.row(k + 1));
      const Zipped pairs =
          zip_quarters(Shorts(load_bits(even, at, end)), Shorts(load_bits(odd, at, end)),
                       std::make_integer_sequence<int, kTileM>{});
#pragma GCC unroll 8
      for (int n = 0; n < kTileN; ++n) {
        const auto* const word = reinterpret_cast<const std::byte*>(b + n);
        low[n] = multiply_add<Bf16>(word, Vec(pairs.low), low[n]);
        high[n] = multiply_add<Bf16>(word, Vec(pairs.high), high[n]);
      }
    }
#pragma GCC unroll 8
    for (int n = 0; n < kTileN; ++n, c += job.c.pitch) {
      const Vec beta = splat(job.beta[first_n + n]);
      const auto [one, other] = in_order(low[n], high[n]);
      store(c, fma(load(c), beta, one));
      if (at + kLanes < job.m) store(c + kLanes, fma(load(c + kLanes), beta, other));
    }
  }

  static void tn(const gemm::TnJob& given, PrefetchList& shared) {
    const gemm::TnJob job = given;  // copies stay in registers
    PrefetchList ahead = shared;
    int64_t at = 0;
    for (; at + kTileM <= job.m; at += kTileM) {
      for (int n = 0; n < job.n.count; n += kTileN) tile(job, n, at, Whole{}, ahead);
    }
    for (int n = 0; at < job.m && n < job.n.count; n += kTileN) tile(job, n, at, job.m, ahead);
    shared = ahead;
  }
};

LATENTOPS_ISA_END
