// LayerNorm of whole rows. A row is widened into a buffer as its sums are taken, and leaves from
// there. An fp32 row is its own buffer.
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

// Takes the moments of a row, less `pivot` if kShifts, and leaves those values in `buffer` unless
// the row holds them already.
template <class T, bool kShifts>
struct Measure {
  const T* x;
  float* buffer;
  Real sums = 0;
  Real squares = 0;

  template <class End>
  LATENTOPS_INLINE void step(int64_t at, End end, Real pivot) {
    Real values = load_real(x, at, end);
    if constexpr (kShifts) values = values - pivot;
    if constexpr (kShifts || sizeof(T) == 2) store_real(buffer, at, Whole{}, values);
    sums = sums + values;
    squares = fma(values, values, squares);
  }

  LATENTOPS_INLINE static Moments row(const T* x, int64_t width, float pivot, float* buffer) {
    Measure measure{x, buffer};
    int64_t at = 0;
    for (; at + kRealLanes <= width; at += kRealLanes) measure.step(at, Whole{}, pivot);
    if (at < width) {
      // The lanes past the end are zeros, and must stay so.
      Real used = 0;
      if constexpr (kShifts) {
        float pivots[kRealLanes];
        store_real(pivots, 0, Whole{}, pivot);
        used = load_real(pivots, 0, width - at);
      }
      measure.step(at, width, used);
    }
    return {folded(measure.sums), folded(measure.squares)};
  }
};

// Lane r is for row r of a group.
struct Statistics {
  LATENTOPS_INLINE Statistics(const Moments (&of)[kRowGroup], const LayerNormJob& job) {
    const float share = 1 / static_cast<float>(job.width);
    mean = sums(of[0].sums, of[1].sums, of[2].sums, of[3].sums) * share;
    spread = sums(of[0].squares, of[1].squares, of[2].squares, of[3].squares) * share - mean * mean;
    variance = spread + static_cast<float>(job.epsilon);
  }

  // Whether the mean's square has not cancelled the spread, and no square has left fp32's range.
  LATENTOPS_INLINE FourInts is_sound() const {
    return (mean * mean <= 2 * spread) & (variance >= 0x1p-100F) & (variance <= 0x1p120F);
  }

  Four mean;
  Four spread;  // the variance without epsilon
  Four variance;
};

// A normalised row is its values times `factor`, plus `offset`.
struct Scales {
  const float* values[kRowGroup];
  Four factor;
  Four offset;
};

// The variance is the mean square less the mean's square, which cancels unless the mean is small.
// So a row with a larger mean is measured again, about that mean. The few for which even that
// fails, such as constant ones, are normalised in float64.
template <class T>
[[gnu::noinline]] Scales measure_rows(const LayerNormJob& job) {
  const int64_t pitch = padded_width(job.width);
  Scales scales;
  Moments of[kRowGroup];  // GCC would zero it with a slow string instruction
  for (int r = 0; r < job.count; ++r) {
    float* const buffer = job.buffer + r * pitch;
    of[r] = Measure<T, false>::row(job.x.row<T>(r), job.width, 0, buffer);
    scales.values[r] = sizeof(T) == 2 ? buffer : job.x.row<float>(r);
  }
  for (int r = job.count; r < kRowGroup; ++r) of[r] = of[0];
  Statistics found(of, job);
  FourInts is_sound = found.is_sound();
  if (any(~is_sound)) {
    for (int r = 0; r < job.count; ++r) {
      if (is_sound[r] != 0) continue;
      float* const buffer = job.buffer + r * pitch;
      of[r] = Measure<T, true>::row(job.x.row<T>(r), job.width, found.mean[r], buffer);
      scales.values[r] = buffer;
    }
    found = Statistics(of, job);
    is_sound = found.is_sound();
  }
  scales.factor = 1 / square_root(found.variance);
  scales.offset = -found.mean * scales.factor;
  for (int r = 0; r < job.count; ++r) {
    if (is_sound[r] != 0 && job.width <= kWidestInFp32) continue;
    float* const buffer = job.buffer + r * pitch;
    convert_row(job.type, job.x.row<T>(r), DType::fp32, buffer, job.width);
    normalise_widely(buffer, job.width, true, job.epsilon);
    scales.values[r] = buffer;
    scales.factor[r] = 1;
    scales.offset[r] = 0;
  }
  return scales;
}

template <class T, Activation kActivation>
struct LayerNormRows {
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
  static void run(const LayerNormJob& given) {
    const Scales scales = measure_rows<T>(given);
    const LayerNormJob job = given;
    for (int r = 0; r < job.count; ++r) {
      const LayerNormRows row{scales.values[r],  job.weight,       job.bias,
                              job.out.row<T>(r), scales.factor[r], scales.offset[r]};
      int64_t at = 0;
      for (; at + kRealLanes <= job.width; at += kRealLanes) {
        prefetch<kRealLanes>(job.x.row<T>(r) + at, kRowGroup * job.x.stride);
        row.step(at, Whole{}, job.streams);
      }
      if (at < job.width) row.step(at, job.width, false);
    }
  }
};

LATENTOPS_ISA_END
