// The rotate kernel, in the three rotary styles.
#pragma once

#include "cpu/rows.h"
#include "cpu/simd/simd.h"

LATENTOPS_ISA_BEGIN

// Pairs in one step: two vectors for each half.
inline constexpr int64_t kPairStep = 2 * kLanes;

LATENTOPS_INLINE Whole twice(Whole end) { return end; }
LATENTOPS_INLINE int64_t twice(int64_t end) { return 2 * end; }

template <class T, class Cos, class Sin>
struct RotaryRow {
  const T* x;
  const Cos* cos;
  const Sin* sin;
  float* out;

  LATENTOPS_INLINE static RotaryRow of(const RotateJob& job, int r, int64_t start) {
    return {job.x.row<T>(r) + start, job.cos.row<Cos>(r) + start, job.sin.row<Sin>(r) + start,
            job.out + r * job.out_pitch + start};
  }

  // out = kept * cos + turned * sin, for two vectors from `at`.
  LATENTOPS_INLINE void mix(Two kept, Two turned, int64_t at) const {
    const Two c = load_two(cos, at, Whole{});
    const Two s = load_two(sin, at, Whole{});
    store(out + at, fma(turned.a, s.a, kept.a * c.a));
    store(out + at + kLanes, fma(turned.b, s.b, kept.b * c.b));
  }

  // Pairs [at, at + kPairStep) of `half`.
  template <RopeStyle kStyle>
  LATENTOPS_INLINE void step(int64_t half, int64_t at) const {
    if constexpr (kStyle == RopeStyle::pairs) {
#pragma GCC unroll 2
      for (int64_t i = 0; i < 2; ++i) {
        const Two pairs = load_two(x, 2 * at + i * kPairStep, Whole{});
        mix(pairs, {quarter_turn(pairs.a), quarter_turn(pairs.b)}, 2 * at + i * kPairStep);
      }
    } else {
      Two first;
      Two second;
      if constexpr (kStyle == RopeStyle::halves) {
        first = load_two(x, at, Whole{});
        second = load_two(x, half + at, Whole{});
      } else {
        const Two low = load_pairs(x, 2 * at, Whole{});
        const Two high = load_pairs(x, 2 * at + kPairStep, Whole{});
        first = {low.a, high.a};
        second = {low.b, high.b};
      }
      mix(first, {-second.a, -second.b}, at);
      mix(second, first, half + at);
    }
  }

  // The same for one vector, which may be cut short by `end`.
  template <class End>
  LATENTOPS_INLINE void mix(Vec kept, Vec turned, int64_t at, End end) const {
    store(out, at, end, fma(turned, load(sin, at, end), kept * load(cos, at, end)));
  }

  // Pairs [at, at + kLanes) of `half`, or those of them before `end`.
  template <RopeStyle kStyle, class End>
  LATENTOPS_INLINE void half_step(int64_t half, int64_t at, End end) const {
    if constexpr (kStyle == RopeStyle::pairs) {
      const Two pairs = load_two(x, 2 * at, twice(end));
      mix(pairs.a, quarter_turn(pairs.a), 2 * at, twice(end));
      mix(pairs.b, quarter_turn(pairs.b), 2 * at + kLanes, twice(end));
    } else {
      const Two v = kStyle == RopeStyle::halves ? Two{load(x, at, end), load(x + half, at, end)}
                                                : load_pairs(x, 2 * at, twice(end));
      mix(v.a, -v.b, at, end);
      mix(v.b, v.a, half + at, twice(end));
    }
  }
};

template <RopeStyle kStyle, class Row>
[[gnu::noinline]] void rotate_any_width(const RotateJob& job, int first, int count) {
  const int64_t half = job.part / 2;
  for (int r = first; r < first + count; ++r) {
    for (int64_t start = 0; start < job.width; start += job.part) {
      const Row row = Row::of(job, r, start);
      int64_t at = 0;
      for (; at + kLanes <= half; at += kLanes) row.template half_step<kStyle>(half, at, Whole{});
      if (at < half) row.template half_step<kStyle>(half, at, half);
    }
  }
}

template <class T>
LATENTOPS_INLINE void prefetch_group(const Rows& rows, int first, int64_t at) {
  if (rows.lookahead == 0) return;
#pragma GCC unroll 4
  for (int r = 0; r < kRowGroup; ++r)
    prefetch<2 * kPairStep>(rows.row<T>(first + r) + 2 * at, rows.lookahead);
}

template <RopeStyle kStyle, class T, class Cos, class Sin>
void rotate(const RotateJob& job, int first, int count) {
  using Row = RotaryRow<T, Cos, Sin>;
  if (count < kRowGroup || job.part != job.width || job.width % (2 * kPairStep) != 0) {
    return rotate_any_width<kStyle, Row>(job, first, count);
  }
  const int64_t half = job.width / 2;
  for (int64_t at = 0; at < half; at += kPairStep) {
    prefetch_group<T>(job.x, first, at);
    prefetch_group<Cos>(job.cos, first, at);
    prefetch_group<Sin>(job.sin, first, at);
    Row row = Row::of(job, first, 0);
    for (int r = 0; r < kRowGroup; ++r) {
      row.template step<kStyle>(half, at);
      row = {bytes_after(row.x, job.x.stride), bytes_after(row.cos, job.cos.stride),
             bytes_after(row.sin, job.sin.stride), row.out + job.out_pitch};
    }
  }
}

template <class T, class Cos, class Sin>
RotateRows pick_style(RopeStyle style) {
  if constexpr (kMixesHalves<T, Cos, Sin>) {
    no_kernel_for("fp16 mixed with bf16");
  } else {
    switch (style) {
      case RopeStyle::halves: return rotate<RopeStyle::halves, T, Cos, Sin>;
      case RopeStyle::pairs: return rotate<RopeStyle::pairs, T, Cos, Sin>;
      default: return rotate<RopeStyle::pairs_to_halves, T, Cos, Sin>;
    }
  }
}

template <bool kInherits = kIsInherited<float>>
RotateRows pick_rotate(DType type, DType cos, DType sin, RopeStyle style) {
  if constexpr (kInherits) {
    return compiled<RowKernels, kBaseIsa>().rotate(type, cos, sin, style);
  } else {
    return visit_float(type, [&]<class T>(T) {
      return visit_float(cos, [&]<class Cos>(Cos) {
        return visit_float(sin, [&]<class Sin>(Sin) { return pick_style<T, Cos, Sin>(style); });
      });
    });
  }
}

LATENTOPS_ISA_END
