// Kernels that make each value from the values at the same place.
#pragma once

#include "cuda/launch.h"
#include "cuda/octet.h"
#include "cuda/warp.h"

namespace latentops::cuda {

// Dense and aligned tensors of one type, an octet for each thread.
template <class Function>
struct OctetJob {
  Function function;
  int64_t octets;
  DType type;
  std::byte* out;
  const std::byte* first;
  const std::byte* second;  // may be null
};

template <class Function>
__global__ void __launch_bounds__(kMapThreads, 1)
    map_octets(const __grid_constant__ OctetJob<Function> job) {
  if (thread_of_grid() >= job.octets) return;
  const int64_t at = thread_of_grid() * kOctet * (job.type == DType::fp32 ? 4 : 2);
  const auto load = [&](const std::byte* from) {
    return visit<Types::floats>(job.type, [&](auto value) {
      return unpack<decltype(value)>(load_aligned<sizeof value>(from + at));
    });
  };
  const Octet first = load(job.first);
  const Octet second = job.second != nullptr ? load(job.second) : first;
  const Octet result = Octet::of([&](int i) { return job.function(first[i], second[i]); });
  visit<Types::floats>(job.type, [&](auto value) {
    store_aligned<sizeof value>(job.out + at, pack<decltype(value)>(result));
  });
}

template <class Function>
struct InFp32 {
  Function function;

  template <class T>
  __device__ T operator()(T first, T second) const {
    return static_cast<T>(function(static_cast<float>(first), static_cast<float>(second)));
  }
};

// out = function(first, second), computed in fp32, on fp16, bf16 or fp32 tensors of one type and
// shape.
template <class Function>
void map_values(const Queue& queue, Function function, const Tensor& out, const Tensor& first,
                const Tensor& second) {
  const auto is_plain = [](const Tensor& each) {
    return is_dense(each) && reinterpret_cast<uintptr_t>(each.data) % 16 == 0;
  };
  const auto one_by_one = [&](const auto&... tensors) {
    if (out.dtype == DType::fp16)
      return map_elements<__half>(queue.stream(), InFp32<Function>{function}, tensors...);
    if (out.dtype == DType::bf16)
      return map_elements<__nv_bfloat16>(queue.stream(), InFp32<Function>{function}, tensors...);
    map_elements<float>(queue.stream(), function, tensors...);
  };
  if (!is_plain(out) || !is_plain(first) || !is_plain(second))
    return one_by_one(out, first, second);
  const auto bytes = [](const Tensor& each) { return static_cast<std::byte*>(each.data); };
  const int64_t count = out.elements();
  const OctetJob<Function> job{function,     count / kOctet,
                               out.dtype,    bytes(out),
                               bytes(first), &first == &second ? nullptr : bytes(second)};
  launch(queue, map_octets<Function>, {ceil_div(job.octets, kMapThreads), kMapThreads}, job);
  const auto rest = [&](const Tensor& each) {
    return Tensor(each.data, each.dtype, {count}).slice(0, job.octets * kOctet, count);
  };
  one_by_one(rest(out), rest(first), rest(second));
}

}  // namespace latentops::cuda
