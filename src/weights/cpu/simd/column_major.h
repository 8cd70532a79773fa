// Kernels for plain weights that are column-major: the transposes of [K, N] tensors. A vector load
// gives one column of neighbouring rows, which is the order of a packed panel.
#pragma once

#include "cpu/gemm/vector.h"
#include "weights/cpu/simd/blocks.h"
#include "weights/cpu/tiling.h"

LATENTOPS_ISA_BEGIN

// For a few tokens. A strip would be a few cache lines from each of K pages, so this takes a whole
// band of strips. It runs down several columns side by side, and adds their products with x to the
// band's sums, which stay in L1.
template <class T>
struct BandProduct {
  static constexpr int kColumns = kAccumulators >= 16 ? 8 : 4;
  static constexpr int64_t kRows = 2 * kLanes;

  // Adds columns [column, column + kCount) of rows [row, row + kRows).
  template <int kCount, class End>
  LATENTOPS_INLINE static void add_rows(const weights::BandJob& job, int64_t column, int64_t row,
                                        End end) {
    Two w[kCount];
    LATENTOPS_UNROLLED
    for (int c = 0; c < kCount; ++c) {
      const auto* const values = reinterpret_cast<const T*>(job.first + (column + c) * job.pitch);
      prefetch<kRows>(values + row, kColumns * job.pitch);
      w[c] = load_two(values, row, end);
    }
    const float* x = job.x + column;
    float* to = job.sums_of(row / weights::kStripRows) + row % weights::kStripRows;
    for (int t = 0; t < job.tokens;
         ++t, x = bytes_after(x, job.x_bytes), to += weights::kSumsPitch) {
      Two sum = {w[0].a * x[0], w[0].b * x[0]};
      LATENTOPS_UNROLLED
      for (int c = 1; c < kCount; ++c) {
        const Vec value = splat(x[c]);
        sum = {fma(w[c].a, value, sum.a), fma(w[c].b, value, sum.b)};
      }
      store(to, load(to) + sum.a);
      store(to + kLanes, load(to + kLanes) + sum.b);
    }
  }

  template <int kCount>
  LATENTOPS_INLINE static void add_columns(const weights::BandJob& job, int64_t column) {
    int64_t row = 0;
    for (; row + kRows <= job.rows; row += kRows) add_rows<kCount>(job, column, row, Whole{});
    if (row < job.rows) add_rows<kCount>(job, column, row, job.rows);
  }

  static void multiply(const weights::BandJob& given) {
    const weights::BandJob job = given;  // The sums' stores cannot alias a copy.
    int64_t column = 0;
    for (; column + kColumns <= job.columns; column += kColumns) add_columns<kColumns>(job, column);
    for (; column < job.columns; ++column) add_columns<1>(job, column);
  }
};

inline weights::MultiplyBand pick_band_product(const weights::Format& format) {
  return visit_float(format.floats, []<class T>(T) { return BandProduct<T>::multiply; });
}

template <class T, class Sink>
LATENTOPS_INLINE void put_columns(Sink& sink, Vec even, Vec odd) {
  if constexpr (Sink::kTakesBf16 && std::is_same_v<T, Bf16>) {
    sink.put(Words(even) >> 16 | Words(odd));  // They came from bf16, so there is nothing to round.
  } else {
    sink.put(Two{even, odd});
  }
}

// As decode_panel.
template <class T, class Sink>
void decode_column_major(const weights::DecodeJob& given) {
  const weights::DecodeJob job = given;  // The stores cannot alias a copy.
  const weights::PlainRows& plain = job.layout.plain;
  const int64_t end = (job.first_block + job.blocks) * kBlockColumns;
  for (int row = 0; row < job.rows; row += kLanes) {
    Sink sink(job, row);
    const auto* const first = reinterpret_cast<const T*>(plain.row(job.panel, job.first_row + row));
    const int64_t rows_left = reinterpret_cast<const T*>(plain.last) - first + 1;
    const int64_t pitch = plain.column_pitch / int64_t{sizeof(T)};
    int64_t at = job.first_block * kBlockColumns;
    for (const int64_t whole = rows_left < kLanes ? 0 : std::min(end, plain.columns);
         at + 2 <= whole; at += 2)
      put_columns<T>(sink, load(first + at * pitch), load(first + (at + 1) * pitch));
    for (; at < end; at += 2)
      put_columns<T>(sink, at < plain.columns ? load(first + at * pitch, 0, rows_left) : Vec{},
                     at + 1 < plain.columns ? load(first + (at + 1) * pitch, 0, rows_left) : Vec{});
  }
}

LATENTOPS_ISA_END
