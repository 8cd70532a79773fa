// The kernel for a B of few rows, as in grouped-query decoding, where n would leave most lanes
// empty. Here the rows of A lie in the lanes: gemm_nt takes dot products, and gemm_tn adds
// multiples of rows. A is read where it lies, and 16-bit values are widened in registers. Such
// products are bound by memory, so the kernel prefetches as many bytes as it reads.
#pragma once

#include <algorithm>

#include "cpu/gemm.h"
#include "cpu/simd/simd.h"

LATENTOPS_ISA_BEGIN

// Rows of B in one pass over A.
#if defined(__aarch64__) || LATENTOPS_VECTOR_BYTES == 64
inline constexpr int kMostAtOnce = 8;  // with 32 registers
#else
inline constexpr int kMostAtOnce = 4;
#endif

// B as [n][k], with rows of k rounded up to kMaxStep.
inline void pack_b_in_rows(gemm::Strided rows, int width, int64_t k, float* to) {
  const int64_t pitch = round_up(k, gemm::kMaxStep);
  for (int n = 0; n < width; ++n)
    std::memcpy(to + n * pitch, rows.data + n * rows.stride, pitch * sizeof(float));
}

// The vectors that one load brings. With AVX-512, a cache line of bf16 is widened into two.
template <class T>
inline constexpr int kVectorsPerLoad =
    std::is_same_v<T, Bf16> && kVectorBytes == kLineBytes ? 2 : 1;

template <class T>
LATENTOPS_INLINE void load_into(Vec (&to)[1], const T* from) {
  to[0] = load(from);
}

template <class T>
LATENTOPS_INLINE void load_into(Vec (&to)[2], const T* from) {
  const Two values = load_two(from, 0, Whole{});
  to[0] = values.a;
  to[1] = values.b;
}

// Both products for kN rows of B, from lane `first_n` on.
template <class T, int kN>
struct FewRows {
  // Rows of A in one pass of gemm_nt.
  static constexpr int kRows = kN < kMostAtOnce ? 4 : 2;

  // Adds kVectors of k, from `at` on, to the dot product of each row of A with each row of B.
  template <int kVectors>
  LATENTOPS_INLINE static void dot_step(const T* const (&a)[kRows], const float* const (&b)[kN],
                                        int64_t at, Vec (&sum)[kRows * kN]) {
    Vec row[kRows][kVectors];
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) load_into(row[r], a[r] + at);
#pragma GCC unroll 2
    for (int v = 0; v < kVectors; ++v) {
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) row[r][v] = in_register(row[r][v]);
#pragma GCC unroll 8
      for (int n = 0; n < kN; ++n) {
        const Vec other = in_register(load(b[n] + at + v * kLanes));
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r) sum[r * kN + n] = fma(row[r][v], other, sum[r * kN + n]);
      }
    }
  }

  [[gnu::noinline]] static void nt(const gemm::NtJob& job, int first_n, PrefetchList& shared) {
    // Values of each row between prefetches.
    constexpr int kRun = PrefetchList::kPieceBytes / sizeof(T) / kRows;
    static_assert(kRun % (kVectorsPerLoad<T> * kLanes) == 0);
    PrefetchList ahead = shared;  // so that its cursor stays in a register
    const int64_t width = job.c.width;
    const int64_t k = job.k;
    const bool adds = job.adds;
    const float* b[kN];
#pragma GCC unroll 8
    for (int n = 0; n < kN; ++n) b[n] = job.b + (first_n + n) * round_up(k, gemm::kMaxStep);
    float* c = job.c.data + first_n;
    for (int first = 0; first < job.m; first += kRows, c += kRows * width) {
      const T* a[kRows];
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) a[r] = reinterpret_cast<const T*>(job.a.row(first + r));
      Vec sum[kRows * kN] = {};
      int64_t at = 0;
      for (; at + kRun <= k; at += kRun) {
        ahead.ask_for_a_piece(Bound::by_memory);
#pragma GCC unroll 8
        for (int i = 0; i < kRun; i += kVectorsPerLoad<T> * kLanes)
          dot_step<kVectorsPerLoad<T>>(a, b, at + i, sum);
      }
      if (at < k) ahead.ask_for_a_piece(Bound::by_memory);
      for (; at < k; at += kLanes) dot_step<1>(a, b, at, sum);

#pragma GCC unroll 8
      for (int i = 0; i < kRows * kN; i += 4) {
        const Four totals = sums(sum[i], sum[i + 1], sum[i + 2], sum[i + 3]);
        if constexpr (kN % 4 == 0) {
          float* const to = c + i / kN * width + i % kN;
          store(to, adds ? totals + load_as<Four>(to) : totals);
        } else {
#pragma GCC unroll 4
          for (int j = 0; j < 4; ++j) {
            float& to = c[(i + j) / kN * width + (i + j) % kN];
            to = adds ? totals[j] + to : totals[j];
          }
        }
      }
    }
    shared = ahead;
  }

  template <int kCount, int kVectors>
  LATENTOPS_INLINE static void add_rows(const std::byte* const*& a, int64_t offset, const float*& b,
                                        int64_t width, Vec (&sum)[kN][kVectors]) {
    const auto* const row = reinterpret_cast<const T*>(*a++ + offset);
    constexpr int kAtOnce = std::min(kVectors, kVectorsPerLoad<T>);
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; v += kAtOnce) {
      Vec values[kAtOnce];
      load_into(values, row + v * kLanes);
#pragma GCC unroll 8
      for (int n = 0; n < kN; ++n) {
#pragma GCC unroll 2
        for (int i = 0; i < kAtOnce; ++i)
          sum[n][v + i] = fma(splat(b[n]), values[i], sum[n][v + i]);
      }
    }
    b += width;
    if constexpr (kCount > 1) add_rows<kCount - 1>(a, offset, b, width, sum);
  }

  // The widest strip of m in gemm_tn. At least eight independent sums hide the latency of a
  // multiply-add.
  static constexpr int kWidest = kN == 1 ? 8 : kN < kMostAtOnce ? 4 : 2;

  // kVectors of m, from `at` on.
  template <int kVectors>
  LATENTOPS_INLINE static void tn_strip(const gemm::TnJob& job, int first_n, int64_t at,
                                        PrefetchList& ahead) {
    constexpr int64_t kBytes = kVectors * kLanes * sizeof(T);
    // Rows between prefetches. Only the widest strip is unrolled; the others count rows.
    constexpr int kRun = std::max<int>(1, PrefetchList::kPieceBytes / kBytes);
    Vec sum[kN][kVectors] = {};
    const float* b = job.b.data + first_n;
    const int64_t width = job.b.width;
    const int64_t offset = job.a.offset + at * int64_t{sizeof(T)};
    const std::byte* const* a = job.a.list;
    const std::byte* const* const end = a + job.k;
    if constexpr (kVectors == kWidest) {
      while (end - a >= kRun) {
        ahead.ask_for_a_piece(Bound::by_memory);
        if (kBytes > PrefetchList::kPieceBytes) ahead.ask_for_a_piece(Bound::by_memory);
        add_rows<kRun>(a, offset, b, width, sum);
      }
    }
    while (a != end) {
      if (kVectors < kWidest && (end - a) % kRun == 0) ahead.ask_for_a_piece(Bound::by_memory);
      add_rows<1>(a, offset, b, width, sum);
    }
#pragma GCC unroll 8
    for (int n = 0; n < kN; ++n) {
      float* const c = job.c.data + (first_n + n) * job.c.pitch + job.first_m + at;
      const Vec beta = splat(job.beta[first_n + n]);
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v)
        store(c + v * kLanes, fma(load(c + v * kLanes), beta, sum[n][v]));
    }
  }

  // Covers m from `at` on, rounded up to whole vectors, with ever narrower strips.
  template <int kVectors>
  LATENTOPS_INLINE static void tn_strips(const gemm::TnJob& job, int first_n, int64_t at,
                                         PrefetchList& ahead) {
    for (; at + (kVectors - 1) * kLanes < job.m; at += kVectors * kLanes)
      tn_strip<kVectors>(job, first_n, at, ahead);
    if constexpr (kVectors > 1) tn_strips<kVectors / 2>(job, first_n, at, ahead);
  }

  [[gnu::noinline]] static void tn(const gemm::TnJob& given, int first_n, PrefetchList& shared) {
    const gemm::TnJob job = given;
    PrefetchList ahead = shared;
    tn_strips<kWidest>(job, first_n, 0, ahead);
    shared = ahead;
  }
};

// Calls pass<FewRows<T, kN>>(first lane) until all of `n` is done, for A of this type.
template <class Pass>
LATENTOPS_INLINE void in_few_rows(DType type, gemm::Lanes n, Pass pass) {
  visit_float(type, [&]<class T>(T) {
    const int end = n.first + n.count;
    int first = n.first;
    for (; first + kMostAtOnce <= end; first += kMostAtOnce) pass(FewRows<T, kMostAtOnce>{}, first);
    for (; first + 4 <= end; first += 4) pass(FewRows<T, 4>{}, first);
    if (end - first == 3) pass(FewRows<T, 3>{}, first);
    if (end - first == 2) pass(FewRows<T, 2>{}, first);
    if (end - first == 1) pass(FewRows<T, 1>{}, first);
  });
}

inline void few_rows_nt(const gemm::NtJob& job, PrefetchList& ahead) {
  in_few_rows(job.a.type, job.n, [&](auto kernel, int first) { kernel.nt(job, first, ahead); });
}

inline void few_rows_tn(const gemm::TnJob& job, PrefetchList& ahead) {
  in_few_rows(job.a.type, job.n, [&](auto kernel, int first) { kernel.tn(job, first, ahead); });
}

LATENTOPS_ISA_END
