// Kernels for plain weights: row-major floats that are read where the caller keeps them.
#pragma once

#include "cpu/gemm/vector.h"
#include "cpu/simd/transpose.h"
#include "weights/cpu/simd/float_blocks.h"

LATENTOPS_ISA_BEGIN

// One vector of operands from a row: pairs of bf16 as they are, or else values widened to fp32.
template <class Operand, class T, class End>
LATENTOPS_INLINE Vec load_operands(const T* row, int64_t at, End end) {
  if constexpr (std::is_same_v<Operand, float>) {
    return load(row, at, end);
  } else if constexpr (std::is_same_v<End, Whole>) {
    return Vec(load_bits(row, at, end));
  } else {
    return at < end ? Vec(load_bits(row, at, end)) : Vec{};
  }
}

template <class T>
LATENTOPS_INLINE const T* plain_row(const weights::PanelLayout& layout, const std::byte* panel,
                                    int64_t row) {
  return reinterpret_cast<const T*>(layout.plain.row(panel, row));
}

// For a few tokens. The sum runs along the lanes, so each result is a dot product. Four rows are
// read at once, and share every load of x: rows r and r + 8 of two panels. As r goes from 0 to 7,
// each of the four reads on through memory without a break.
template <class T, class Operand>
struct PlainProduct {
  static constexpr int kStreams = 4;
  static constexpr int kHalf = kPanelRows / 2;
  static constexpr int kTokens = kAccumulators >= 16 ? 4 : 2;
  static constexpr int64_t kStep = kVectorBytes / sizeof(Operand);
  static constexpr int64_t kLineValues = kLineBytes / sizeof(T);

  using Rows = std::array<const T*, kStreams>;

  static Rows rows_at(const weights::StripJob& job, const weights::Strip& strip, int panel,
                      int row) {
    Rows rows;
    for (int s = 0; s < kStreams; ++s)
      rows[s] = plain_row<T>(job.layout, strip.panels[panel + s / 2], s % 2 * kHalf + row);
    return rows;
  }

  template <int kCount, class End>
  LATENTOPS_INLINE static void add_line(const Rows& rows, const Operand* x, int64_t x_bytes,
                                        int64_t first, End end, Vec (&sum)[kCount][kStreams]) {
    LATENTOPS_UNROLLED
    for (int64_t at = first; at < first + kLineValues; at += kStep) {
      Vec w[kStreams];
      LATENTOPS_UNROLLED
      for (int s = 0; s < kStreams; ++s) w[s] = load_operands<Operand>(rows[s], at, end);
      LATENTOPS_UNROLLED
      for (int t = 0; t < kCount; ++t) {
        const Vec values = in_register(load_as<Vec>(bytes_after(x + at, t * x_bytes)));
        LATENTOPS_UNROLLED
        for (int s = 0; s < kStreams; ++s)
          sum[t][s] = multiply_add<Operand>(values, w[s], sum[t][s]);
      }
    }
  }

  // Takes the tokens from `token` on, kCount at a time, and what is left in halves of that.
  template <int kCount>
  LATENTOPS_INLINE static void multiply_rows(const weights::StripJob& job, const Rows& rows,
                                             const Rows& ahead, int token, float* to) {
    const int64_t columns = job.layout.plain.columns;
    for (; token + kCount <= job.tokens; token += kCount) {
      const Operand* const x = bytes_after(static_cast<const Operand*>(job.x), token * job.x_bytes);
      Vec sum[kCount][kStreams] = {};
      int64_t at = 0;
      for (; at + kLineValues <= columns; at += kLineValues) {
        LATENTOPS_UNROLLED
        for (int s = 0; s < kStreams; ++s) prefetch<1>(ahead[s], at * int64_t{sizeof(T)});
        add_line(rows, x, job.x_bytes, at, Whole{}, sum);
      }
      if (at < columns) add_line(rows, x, job.x_bytes, at, columns, sum);  // x ends in zeros.
      LATENTOPS_UNROLLED
      for (int t = 0; t < kCount; ++t) {
        const Four totals = sums(sum[t][0], sum[t][1], sum[t][2], sum[t][3]);
        for (int64_t s = 0; s < kStreams; ++s)
          to[(token + t) * weights::kSumsPitch + s * kHalf] = totals[s];
      }
    }
    if constexpr (kCount > 1) multiply_rows<kCount / 2>(job, rows, ahead, token, to);
  }

  static void multiply(const weights::StripJob& job) {
    for (int panel = 0; panel < job.strip.count; panel += 2) {  // A strip has an even count.
      Rows rows = rows_at(job, job.strip, panel, 0);
      for (int row = 0; row < kHalf; ++row) {
        const Rows ahead = row + 1 < kHalf      ? rows_at(job, job.strip, panel, row + 1)
                           : job.next.count > 0 ? rows_at(job, job.next, 0, 0)
                                                : rows;
        multiply_rows<kTokens>(job, rows, ahead, 0, job.sums + int64_t{panel} * kPanelRows + row);
        rows = ahead;
      }
    }
  }
};

// As decode_panel. It transposes squares of words, so that each lane holds a row.
template <class T, class Sink>
void decode_plain(const weights::DecodeJob& given) {
  const weights::DecodeJob job = given;  // The stores cannot alias a copy.
  using Operand = std::conditional_t<Sink::kTakesBf16 && std::is_same_v<T, Bf16>, Bf16, float>;
  constexpr int64_t kStep = kVectorBytes / sizeof(Operand);
  const int64_t first = job.first_block * kBlockColumns;
  const int64_t count = job.blocks * kBlockColumns;
  const int64_t columns = job.layout.plain.columns;
  for (int row = 0; row < job.rows; row += kLanes) {
    Sink sink(job, row);
    const T* rows[kLanes];
    for (int i = 0; i < kLanes; ++i)
      rows[i] = plain_row<T>(job.layout, job.panel, job.first_row + row + i);
    for (int64_t at = first; at < first + count; at += kStep) {
      Vec square[kLanes];
      if (at + kStep <= columns) [[likely]] {
        LATENTOPS_UNROLLED
        for (int i = 0; i < kLanes; ++i) {
          square[i] = load_operands<Operand>(rows[i], at, Whole{});
          if (!job.caller_prefetches) prefetch<1>(rows[i], (at + count) * int64_t{sizeof(T)});
        }
      } else {
        for (int i = 0; i < kLanes; ++i) square[i] = load_operands<Operand>(rows[i], at, columns);
      }
      transpose(square);
      LATENTOPS_UNROLLED
      for (int i = 0; i < kLanes; i += 2) {
        if constexpr (std::is_same_v<Operand, float>) {
          sink.put(Two{square[i], square[i + 1]});
        } else {
          sink.put(Words(square[i]));
          sink.put(Words(square[i + 1]));
        }
      }
    }
  }
}

LATENTOPS_ISA_END
