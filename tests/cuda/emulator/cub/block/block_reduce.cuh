// Stands in for CUB's header. As there, only thread 0 gets the result.
#pragma once

#include <limits>

#include "block_scan.cuh"

namespace cub {

template <class T, int kThreads>
struct BlockReduce : BlockScan<T, kThreads> {
  using BlockScan<T, kThreads>::BlockScan;

  T Sum(T value) {  // NOLINT(readability-identifier-naming)
    T total;
    this->InclusiveSum(value, value, total);
    return threadIdx.x == 0 ? total : std::numeric_limits<T>::quiet_NaN();
  }
};

}  // namespace cub
