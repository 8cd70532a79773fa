// Norms of whole rows. A row is widened into a buffer as its sums are taken, and leaves from there.
// A plain fp32 row is its own buffer.
#pragma once

#include <algorithm>

#include "cpu/simd/functions.h"
#include "norm/cpu/kernels.h"
#include "norm/cpu/simd/wide.h"
#include "rows/cpu/float_rows.h"

LATENTOPS_ISA_BEGIN

// Past this width, sums in fp32 would lose accuracy.
inline constexpr int64_t kWidestInFp32 = 256 * kLanes;

struct Moments {
  Vec sums;
  Vec squares;
};

template <class T, bool kAdds>
struct Widen {
  const T* x;
  const T* residual;
  T* sum;
  float* buffer;
  Real sums = filled(0);
  Real squares = filled(0);

  template <class End>
  LATENTOPS_INLINE void step(int64_t at, End end) {
    Real values = load_real(x, at, end);
    if constexpr (kAdds) {
      values = values + load_real(residual, at, end);
      store_real(sum, at, end, values);
    }
    if constexpr (kAdds || sizeof(T) == 2) store_real(buffer, at, Whole{}, values);
    sums = sums + values;
    squares = fma(values, values, squares);
  }

  LATENTOPS_INLINE static Moments row(const RowNormJob& job, int r, float* to) {
    Widen widen{job.x.row<T>(r), job.residual.row<T>(r), job.sum.row<T>(r), to};
    const int64_t width = job.width;
    int64_t at = 0;
    for (; at + kRealLanes <= width; at += kRealLanes) widen.step(at, Whole{});
    if (at < width) widen.step(at, width);
    return {folded(widen.sums), folded(widen.squares)};
  }
};

// A normalised row is its values times `factor`, plus `offset`.
struct Scales {
  const float* values[kRowGroup];
  Four factor;
  Four offset;
};

// The variance is the mean square less the mean's square, which is accurate only while the mean is
// small. Other rows are normalised in float64, as are those whose squares leave fp32's range.
template <class T>
[[gnu::noinline]] Scales measure_rows(const RowNormJob& job) {
  const int64_t pitch = padded_width(job.width);
  const bool adds = job.sum.data != nullptr;
  Moments of[kRowGroup];  // GCC would zero it with a slow string instruction
  for (int r = 0; r < job.count; ++r) {
    float* const buffer = job.buffer + r * pitch;
    of[r] = adds ? Widen<T, true>::row(job, r, buffer) : Widen<T, false>::row(job, r, buffer);
  }
  for (int r = job.count; r < kRowGroup; ++r) of[r] = of[0];
  const float share = 1 / static_cast<float>(job.width);
  const Four mean =
      job.centres ? sums(of[0].sums, of[1].sums, of[2].sums, of[3].sums) * share : Four{};
  const Four square = sums(of[0].squares, of[1].squares, of[2].squares, of[3].squares) * share;
  const Four variance = square - mean * mean + static_cast<float>(job.epsilon);
  const FourInts is_sound =
      (mean * mean <= 2 * variance) & (variance >= 0x1p-100F) & (variance <= 0x1p120F);
  Scales scales{.values = {}, .factor = 1 / square_root(variance), .offset = {}};
  scales.offset = -mean * scales.factor;
  for (int r = 0; r < job.count; ++r) {
    float* const buffer = job.buffer + r * pitch;
    scales.values[r] = adds || sizeof(T) == 2 ? buffer : job.x.row<float>(r);
    if (is_sound[r] != 0 && job.width <= kWidestInFp32) continue;
    if (scales.values[r] != buffer) std::copy_n(scales.values[r], job.width, buffer);
    normalise_widely(buffer, job.width, job.centres, job.epsilon);
    scales.values[r] = buffer;
    scales.factor[r] = 1;
    scales.offset[r] = 0;
  }
  return scales;
}

template <class T, Activation kActivation>
struct NormRows {
  const float* values;
  const float* weight;
  const float* bias;
  T* out;
  Real factor;
  Real offset;

  template <class End>
  LATENTOPS_INLINE void step(int64_t at, End end, bool streams) const {
    const Real normal = fma(load_real(values, at, end), factor, offset);
    const Real z = fma(normal, load_real(weight, at, Whole{}), load_real(bias, at, Whole{}));
    store_or_stream(out, at, end, activate<kActivation>(z), streams);
  }

  // The next group's rows arrive while this one's are computed.
  static void run(const RowNormJob& given) {
    const Scales scales = measure_rows<T>(given);
    const RowNormJob job = given;
    for (int r = 0; r < job.count; ++r) {
      const NormRows row{scales.values[r],
                         job.weight,
                         job.bias,
                         job.out.row<T>(r),
                         filled(scales.factor[r]),
                         filled(scales.offset[r])};
      int64_t at = 0;
      for (; at + kRealLanes <= job.width; at += kRealLanes) {
        prefetch<kRealLanes>(job.x.row<T>(r) + at, kRowGroup * job.x.stride);
        if (job.sum.data != nullptr)
          prefetch<kRealLanes>(job.residual.row<T>(r) + at, kRowGroup * job.residual.stride);
        row.step(at, Whole{}, job.streams);
      }
      if (at < job.width) row.step(at, job.width, false);
    }
  }
};

LATENTOPS_ISA_END
