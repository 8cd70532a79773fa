// The two passes of a group norm, on rows of channels.
#pragma once

#include "cpu/simd/functions.h"
#include "norm/cpu/kernels.h"
#include "norm/cpu/simd/wide.h"

LATENTOPS_ISA_BEGIN

// A few rows are summed in fp32 about the first of them, which bounds what their squares can
// cancel. Those sums are then moved to the job's pivot.
template <class T>
struct ColumnSums {
  template <class End>
  LATENTOPS_INLINE static void strip(const ColumnSumsJob& job, int64_t at, End end,
                                     const std::byte*& ahead) {
    const Real first = load_real(job.x.row<T>(0), at, end);
    Real sums = 0;
    Real squares = 0;
    for (int r = 0; r < job.count; ++r) {
      prefetch<kRealLanes * sizeof(T)>(ahead, 0);
      ahead = bytes_after(ahead, kRealLanes * sizeof(T));
      const Real values = load_real(job.x.row<T>(r), at, end) - first;
      sums = sums + values;
      squares = fma(values, values, squares);
    }
    float parts[3][kRealLanes];
    store_real(parts[0], 0, Whole{}, first);
    store_real(parts[1], 0, Whole{}, sums);
    store_real(parts[2], 0, Whole{}, squares);
    for (int64_t d = 0; d < kRealLanes; d += kWideLanes) {
      const Wide shift = load_wide(parts[0] + d) - load_wide(job.pivot + at + d);
      const Wide moved = load_wide(parts[1] + d) + shift * static_cast<double>(job.count);
      add_to(job.sums + at + d, moved);
      add_to(job.squares + at + d,
             load_wide(parts[2] + d) + shift * (load_wide(parts[1] + d) + moved));
    }
  }

  // Strips cut across the rows, so the next rows are asked for in the order of their addresses.
  static void run(const ColumnSumsJob& given) {
    const ColumnSumsJob job = given;
    const std::byte* ahead = bytes_after(job.x.data, job.count * job.x.stride);
    int64_t at = 0;
    for (; at + kRealLanes <= job.width; at += kRealLanes) strip(job, at, Whole{}, ahead);
    if (at < job.width) strip(job, at, job.width, ahead);
  }
};

template <class T, Activation kActivation>
struct NormColumns {
  template <class End>
  LATENTOPS_INLINE static void step(const ColumnNormJob& job, const T* x, T* out, int64_t at,
                                    End end) {
    const Real centred = load_real(x, at, end) - load_real(job.mean, at, Whole{});
    const Real z =
        fma(centred, load_real(job.factor, at, Whole{}), load_real(job.offset, at, Whole{}));
    store_or_stream(out, at, end, activate<kActivation>(z), job.streams);
  }

  static void run(const ColumnNormJob& given) {
    const ColumnNormJob job = given;
    for (int r = 0; r < job.count; ++r) {
      const T* const x = job.x.row<T>(r);
      int64_t at = 0;
      for (; at + kRealLanes <= job.width; at += kRealLanes) {
        prefetch<kRealLanes>(x + at, 4096);
        step(job, x, job.out.row<T>(r), at, Whole{});
      }
      if (at < job.width) step(job, x, job.out.row<T>(r), at, job.width);
    }
  }
};

LATENTOPS_ISA_END
