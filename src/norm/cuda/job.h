// What the norms' kernels share. Their sums are in float64, about a value of the set, so no square
// overflows and no variance cancels.
#pragma once

#include "cuda/functions.h"
#include "cuda/team.h"
#include "norm/norm.h"
#include "rows/cuda/rows.h"

namespace latentops::cuda {

inline constexpr int kNormThreads = BlockTeam::kSize;

inline TensorRows rows_of(const Tensor& tensor) {
  return tensor ? TensorRows(tensor, tensor.shape) : TensorRows();
}

struct Statistics {
  double pivot;
  double mean;  // less the pivot
  double factor;

  __device__ float normal(float x) const { return static_cast<float>((x - pivot - mean) * factor); }
};

struct NormJob {
  explicit NormJob(const Norm& norm)
      : sets(norm),
        centres(norm.centres),
        activation(norm.activation),
        epsilon(norm.epsilon),
        weight(rows_of(norm.weight)),
        bias(rows_of(norm.bias)) {}

  // From the sums of x - pivot and of its square.
  __device__ Statistics statistics(double pivot, double sum, double squares) const {
    const double mean = centres ? sum / static_cast<double>(sets.size()) : 0;
    const double variance = squares / static_cast<double>(sets.size()) - mean * mean;
    return {pivot, mean, 1 / sqrt((variance < 0 ? 0 : variance) + epsilon)};
  }

  __device__ Octet finished(const Octet& normal, int column) const {
    const Octet by = weight ? weight.load(weight.starts.at(0), column) : Octet::all(1);
    const Octet plus = bias ? bias.load(bias.starts.at(0), column) : Octet{};
    return Octet::of([&](int i) { return activate(activation, fmaf(normal[i], by[i], plus[i])); });
  }

  NormSets sets;
  bool centres;
  Activation activation;
  double epsilon;
  TensorRows weight;
  TensorRows bias;
};

template <class Job>
void launch_threads(const Queue& queue, void (*kernel)(Job), int64_t threads, const Job& job) {
  launch(queue, kernel, {ceil_div(threads, kNormThreads), kNormThreads}, job);
}

}  // namespace latentops::cuda
