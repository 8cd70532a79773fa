// Launches and an element-wise loop, for a plug-in's CUDA kernels. The tensors' device is the
// current one while a kernel runs.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <new>
#include <utility>

#include "latentops/check.h"
#include "latentops/loops.h"

namespace latentops::cuda {

// Throws unless a call of the runtime has succeeded.
inline void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // It is reported here, so a later call must not find it.
  if (status == cudaErrorMemoryAllocation) throw std::bad_alloc();
  throw Error(ErrorKind::device, text("CUDA failed at ", what, ": ", cudaGetErrorString(status)));
}

// The elements of kCount tensors, by row-major position in the first. It throws Error unless the
// others broadcast to that one's shape.
template <size_t kCount>
class Elements {
 public:
  explicit Elements(const std::array<const Tensor*, kCount>& tensors) {
    check_loop_shapes(tensors);
    const Dims& shape = tensors[0]->shape;
    for (size_t t = 0; t < kCount; ++t) data_[t] = static_cast<std::byte*>(tensors[t]->data);
    const bool is_flat = RowWalk<kCount>(tensors, 0, -1).run() == tensors[0]->elements();
    for (int axis = -1; axis >= -shape.rank() && (!is_flat || rank_ != 1); --axis) {
      if (shape[axis] == 1) continue;
      for (size_t t = 0; t < kCount; ++t) strides_[rank_][t] = byte_stride(*tensors[t], axis);
      sizes_[rank_++] = shape[axis];
    }
  }

  __device__ void find(int64_t position, std::byte* (&addresses)[kCount]) const {
    for (size_t t = 0; t < kCount; ++t) addresses[t] = data_[t];
#pragma unroll 1
    for (int a = 0; a < rank_; ++a) {
      const int64_t outer = a + 1 < rank_ ? position / sizes_[a] : 0;
      for (size_t t = 0; t < kCount; ++t)
        addresses[t] += (position - outer * sizes_[a]) * strides_[a][t];
      position = outer;
    }
  }

 private:
  std::byte* data_[kCount] = {};
  int rank_ = 0;
  int64_t sizes_[kMaxRank] = {};  // innermost first
  int64_t strides_[kMaxRank][kCount] = {};
};

inline constexpr int kMapThreads = 256;

// Gives a kernel up to so many threads. It must step through its work by the grid's size.
template <class Kernel, class... Arguments>
void launch_threads(void* stream, int64_t threads, Kernel kernel, const Arguments&... arguments) {
  constexpr int64_t kMostBlocks = 1 << 16;
  if (threads == 0) return;
  cudaLaunchConfig_t config{};
  config.gridDim = static_cast<unsigned>(std::min(ceil_div(threads, kMapThreads), kMostBlocks));
  config.blockDim = kMapThreads;
  config.stream = static_cast<cudaStream_t>(stream);
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "a launch");
}

template <class T, class Function, size_t... kInput>
__global__ void __launch_bounds__(kMapThreads, 1)
    map_each_element(const __grid_constant__ Elements<1 + sizeof...(kInput)> elements,
                     int64_t count, Function function) {
  const int64_t step = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += step) {
    std::byte* at[1 + sizeof...(kInput)];
    elements.find(i, at);
    *reinterpret_cast<T*>(at[0]) = function(*reinterpret_cast<const T*>(at[kInput + 1])...);
  }
}

template <class T, class Function, size_t... kInput>
auto map_kernel(std::index_sequence<kInput...> /*inputs*/) {
  return map_each_element<T, Function, kInput...>;
}

// out = function(inputs...), on a stream. `function` is an object whose call operator is
// __device__. Before the launch, it throws Error unless all hold T and the inputs broadcast to the
// shape of `out`.
template <class T, class Function, class... Inputs>
void map_elements(void* stream, Function function, const Tensor& out, const Inputs&... inputs) {
  check_loop_types<T, 1 + sizeof...(Inputs)>({&out, &inputs...});
  const Elements<1 + sizeof...(Inputs)> elements({&out, &inputs...});
  launch_threads(stream, out.elements(),
                 map_kernel<T, Function>(std::index_sequence_for<Inputs...>{}), elements,
                 out.elements(), function);
}

}  // namespace latentops::cuda
