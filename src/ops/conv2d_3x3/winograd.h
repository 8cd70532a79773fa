// The transforms of Winograd's F(4x4, 3x3), at the points 0, 1, -1, 2, -2 and infinity. Each is one
// along the columns, and then the same along the rows.
#pragma once

#include "cpu/simd/simd.h"

LATENTOPS_ISA_BEGIN

template <int kCount>
struct Line {
  Vec v[kCount];
};

LATENTOPS_INLINE Line<6> of_pixels(const Line<6>& line) {
  const Vec(&d)[6] = line.v;
  const Vec even_of_1 = fma(d[2], splat(-4), d[4]);
  const Vec odd_of_1 = fma(d[1], splat(-4), d[3]);
  const Vec even_of_2 = d[4] - d[2];
  const Vec half_odd_of_2 = d[3] - d[1];
  return {{fma(d[0] - d[2], splat(4), even_of_2), even_of_1 + odd_of_1, even_of_1 - odd_of_1,
           fma(half_odd_of_2, splat(2), even_of_2), fma(half_odd_of_2, splat(-2), even_of_2),
           fma(half_odd_of_2, splat(-4), d[5] - d[3])}};
}

LATENTOPS_INLINE Line<6> of_taps(const Line<3>& line) {
  const Vec(&g)[3] = line.v;
  const Vec even_of_1 = g[0] + g[2];
  const Vec even_of_2 = fma(g[2], splat(4), g[0]);
  return {{g[0] * 0.25F, (even_of_1 + g[1]) * (-1 / 6.0F), (even_of_1 - g[1]) * (-1 / 6.0F),
           fma(g[1], splat(2), even_of_2) * (1 / 24.0F),
           fma(g[1], splat(-2), even_of_2) * (1 / 24.0F), g[2]}};
}

LATENTOPS_INLINE Line<4> of_products(const Line<6>& line) {
  const Vec(&m)[6] = line.v;
  const Vec even_of_1 = m[1] + m[2];
  const Vec odd_of_1 = m[1] - m[2];
  const Vec even_of_2 = m[3] + m[4];
  const Vec odd_of_2 = m[3] - m[4];
  return {{m[0] + even_of_1 + even_of_2, fma(odd_of_2, splat(2), odd_of_1),
           fma(even_of_2, splat(4), even_of_1), fma(odd_of_2, splat(8), odd_of_1) + m[5]}};
}

// Squares are row-major. `source.at(i)` gives the input, and `target.set(i, value)` takes the
// result.
template <int kFrom, int kTo, Line<kTo> (*kAlong)(const Line<kFrom>&), class Source, class Target>
LATENTOPS_INLINE void both_ways(const Source& source, Target& target) {
  Line<kFrom> rows[kTo];
#pragma GCC unroll 6
  for (int column = 0; column < kFrom; ++column) {
    Line<kFrom> line;
#pragma GCC unroll 6
    for (int row = 0; row < kFrom; ++row) line.v[row] = source.at(row * kFrom + column);
    const Line<kTo> done = kAlong(line);
#pragma GCC unroll 6
    for (int row = 0; row < kTo; ++row) rows[row].v[column] = done.v[row];
  }
#pragma GCC unroll 6
  for (int row = 0; row < kTo; ++row) {
    const Line<kTo> done = kAlong(rows[row]);
#pragma GCC unroll 6
    for (int column = 0; column < kTo; ++column) target.set(row * kTo + column, done.v[column]);
  }
}

template <class Float>
struct Spaced {
  Float* first;
  int64_t stride;

  LATENTOPS_INLINE Vec at(int i) const { return load(first + i * stride); }
  LATENTOPS_INLINE void set(int i, Vec value) const { store(first + i * stride, value); }
};

LATENTOPS_ISA_END
