// The residual's sum, which add_rms_norm both returns and normalises.
#pragma once

#include "cpu/simd/functions.h"
#include "norm/cpu/kernels.h"

LATENTOPS_ISA_BEGIN

template <class T>
struct AddRows {
  template <class End>
  LATENTOPS_INLINE static void step(const T* x, const T* residual, T* sum, float* unrounded,
                                    int64_t at, End end) {
    const Real values = load_real(x, at, end) + load_real(residual, at, end);
    store_real(sum, at, end, values);
    if constexpr (sizeof(T) == 2) store_real(unrounded, at, Whole{}, values);
  }

  static void run(const AddJob& given) {
    const AddJob job = given;
    for (int r = job.first; r < job.first + job.count; ++r) {
      const T* const x = job.x.row<T>(r);
      const T* const residual = job.residual.row<T>(r);
      T* const sum = job.sum.row<T>(r);
      float* const unrounded = job.unrounded + r * job.width;
      int64_t at = 0;
      for (; at + kRealLanes <= job.width; at += kRealLanes)
        step(x, residual, sum, unrounded, at, Whole{});
      if (at < job.width) step(x, residual, sum, unrounded, at, job.width);
    }
  }
};

LATENTOPS_ISA_END
