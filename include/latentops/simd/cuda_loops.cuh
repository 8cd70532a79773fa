// map_values and map_rows on a GPU. latentops/simd.h says what they do.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "latentops/loops.cuh"
#include "latentops/simd/octet.cuh"
#include "latentops/simd/operands.h"
#include "latentops/simd/real.h"

LATENTOPS_ISA_BEGIN

inline constexpr int kWarpLanes = 32;

// A loop's tensors, in the order of detail::in_order(). An item is a value, an octet or a row.
template <size_t kOutputs, size_t kInputs>
struct Operands {
  static constexpr size_t kFirstOutput = 1;
  static constexpr size_t kFirstInput = 1 + kOutputs;
  static constexpr size_t kCount = 1 + kOutputs + kInputs;

  Elements<kCount> starts;  // of each value or row
  DType types[kCount] = {};
  int64_t widths[kCount] = {};   // of a row; 0 for an output that is absent
  int64_t strides[kCount] = {};  // along a row, in bytes
};

// A kernel steps through items [first, end) with all of the grid's threads.
struct Items {
  int64_t first;
  int64_t end;
};

LATENTOPS_INLINE int64_t thread_in_grid() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
LATENTOPS_INLINE int64_t threads_in_grid() { return int64_t{gridDim.x} * blockDim.x; }

LATENTOPS_INLINE Real load_value(DType type, const std::byte* from) {
  return visit<Types::floats>(type, [&](auto value) {
    return static_cast<float>(*reinterpret_cast<const decltype(value)*>(from));
  });
}

LATENTOPS_INLINE void store_value(DType type, std::byte* to, Real real) {
  visit<Types::floats>(type, [&](auto value) {
    *reinterpret_cast<decltype(value)*>(to) = static_cast<decltype(value)>(real.v[0]);
  });
}

// The values from one position onwards: a warp's row, or the single value of a thread.
template <size_t kOutputs, size_t kInputs>
class Row {
 public:
  using All = Operands<kOutputs, kInputs>;

  LATENTOPS_INLINE Row(const All& all, int64_t position, int lane) : all_(all), lane_(lane) {
    all.starts.find(position, starts_);
  }

  LATENTOPS_INLINE int64_t width() const { return all_.widths[0]; }

  template <class Function>
  LATENTOPS_INLINE Real sum(Function function) const {
    return reduce<Sum>(function);
  }

  template <class Function>
  LATENTOPS_INLINE Real max(Function function) const {
    return reduce<Maximum>(function);
  }

  template <class Function>
  LATENTOPS_INLINE void store(Function function) const {
    Outputs<kOutputs> first{};
    // A row of no width still has a value for an output that takes one for each row.
    for (int64_t at = lane_; at < width() || at == 0; at += kWarpLanes) {
      const Outputs<kOutputs> results =
          as_outputs(apply(function, at, std::make_index_sequence<kInputs>{}));
      if (at == 0) first = results;
      write(results, at, /*narrow=*/false);
    }
    if (width() == 1) return;
    // Such an output may be an input too, which the other lanes read.
    __syncwarp();
    if (lane_ == 0) write(first, 0, /*narrow=*/true);
    __syncwarp();
  }

 private:
  LATENTOPS_INLINE std::byte* address(size_t t, int64_t at) const {
    return starts_[t] + at * all_.strides[t];
  }

  // To the outputs that have one value for each row, or to the others.
  LATENTOPS_INLINE void write(const Outputs<kOutputs>& results, int64_t at, bool narrow) const {
#pragma unroll
    for (size_t i = 0; i < kOutputs; ++i) {
      const size_t t = All::kFirstOutput + i;
      if (at < all_.widths[t] && (all_.widths[t] != width()) == narrow)
        store_value(all_.types[t], address(t, at), results.values[i]);
    }
  }

  LATENTOPS_INLINE Real input(size_t t, int64_t at) const {
    return all_.widths[t] > 0 ? load_value(all_.types[t], address(t, at)) : 0;
  }

  template <class Function, size_t... kInput>
  LATENTOPS_INLINE auto apply(Function& function, int64_t at,
                              std::index_sequence<kInput...> /*inputs*/) const {
    return function(input(All::kFirstInput + kInput, at)...);
  }

  template <class Reduction, class Function>
  LATENTOPS_INLINE Real reduce(Function& function) const {
    Real total = Reduction::kIdentity;
    for (int64_t at = lane_; at < width(); at += kWarpLanes)
      total = Reduction::of(total, apply(function, at, std::make_index_sequence<kInputs>{}));
#pragma unroll
    for (int distance = kWarpLanes / 2; distance > 0; distance /= 2)
      total = Reduction::of(total, __shfl_xor_sync(~0U, total.v[0], distance));
    return total;
  }

  const All& all_;
  int lane_;
  std::byte* starts_[All::kCount];
};

template <size_t kOutputs, size_t kInputs, class Function>
__global__ void __launch_bounds__(kMapThreads, 1)
    map_each_row(const __grid_constant__ Operands<kOutputs, kInputs> all, Items rows,
                 Function function) {
  const auto lane = static_cast<int>(threadIdx.x % kWarpLanes);
  for (int64_t i = thread_in_grid() / kWarpLanes; i < rows.end;
       i += threads_in_grid() / kWarpLanes) {
    const Row<kOutputs, kInputs> row(all, i, lane);
    function(row);
  }
}

template <size_t kOutputs, size_t kInputs, class Function>
__global__ void __launch_bounds__(kMapThreads, 1)
    map_each_value(const __grid_constant__ Operands<kOutputs, kInputs> all, Items values,
                   Function function) {
  for (int64_t i = values.first + thread_in_grid(); i < values.end; i += threads_in_grid())
    Row<kOutputs, kInputs>(all, i, 0).store(function);
}

LATENTOPS_INLINE Octet load_octet(DType type, const std::byte* from) {
  return visit<Types::floats>(
      type, [&](auto value) { return unpack<decltype(value)>(load_aligned<sizeof value>(from)); });
}

// For dense and aligned tensors of one shape.
template <size_t kOutputs, class Function, size_t... kInput>
__global__ void __launch_bounds__(kMapThreads, 1)
    map_octets(const __grid_constant__ Operands<kOutputs, sizeof...(kInput)> all, Items octets,
               Function function) {
  using All = Operands<kOutputs, sizeof...(kInput)>;
  for (int64_t i = thread_in_grid(); i < octets.end; i += threads_in_grid()) {
    std::byte* at[All::kCount];
    all.starts.find(i * kOctet, at);
    const Octet inputs[] = {
        load_octet(all.types[All::kFirstInput + kInput], at[All::kFirstInput + kInput])...};
    Outputs<kOutputs> results[kOctet];
#pragma unroll
    for (int k = 0; k < kOctet; ++k) results[k] = as_outputs(function(Real(inputs[kInput][k])...));
#pragma unroll
    for (size_t o = 0; o < kOutputs; ++o) {
      const size_t t = All::kFirstOutput + o;
      if (all.widths[t] == 0) continue;
      const Octet octet = Octet::of([&](int k) { return results[k].values[o].v[0]; });
      visit<Types::floats>(all.types[t], [&](auto value) {
        store_aligned<sizeof value>(at[t], pack<decltype(value)>(octet));
      });
    }
  }
}

template <size_t kOutputs, class Function, size_t... kInput>
auto octet_kernel(std::index_sequence<kInput...> /*inputs*/) {
  return map_octets<kOutputs, Function, kInput...>;
}

template <size_t kOutputs, size_t kInputs>
Operands<kOutputs, kInputs> operands_of(detail::Over over, const Tensor& extent,
                                        const Tensor (&outputs)[kOutputs],
                                        const Tensor (&inputs)[kInputs]) {
  constexpr size_t kCount = Operands<kOutputs, kInputs>::kCount;
  const auto tensors = detail::in_order(extent, outputs, inputs);
  const bool is_rows = over == detail::Over::rows;
  std::array<Tensor, kCount> starts;
  std::array<const Tensor*, kCount> pointers{};
  for (size_t t = 0; t < kCount; ++t) {
    starts[t] = *tensors[t];
    if (is_rows && starts[t].rank() > 0) starts[t].shape[-1] = 1;
    pointers[t] = &starts[t];
  }
  Operands<kOutputs, kInputs> all{Elements<kCount>(pointers)};
  for (size_t t = 0; t < kCount; ++t) {
    all.types[t] = tensors[t]->dtype;
    all.widths[t] = !*tensors[t] ? 0 : is_rows ? detail::width_of(*tensors[t]) : 1;
    all.strides[t] = byte_stride(*tensors[t], -1);
  }
  return all;
}

namespace kit {

template <size_t kOutputs, size_t kInputs, class Function>
void map_values(const Context& context, int64_t /*grain*/, const Tensor (&outputs)[kOutputs],
                const Tensor (&inputs)[kInputs], const Function& function) {
  const Tensor extent = detail::checked_extent(detail::Over::values, outputs, inputs);
  const int64_t count = extent.elements();
  if (count == 0) return;
  const auto all = operands_of(detail::Over::values, extent, outputs, inputs);
  const auto is_plain = [&](const Tensor& each) {
    return !each || (each.elements() == count && is_dense(each) &&
                     reinterpret_cast<uintptr_t>(each.data) % 16 == 0);
  };
  const bool are_plain =
      std::ranges::all_of(outputs, is_plain) && std::ranges::all_of(inputs, is_plain);
  const int64_t octets = are_plain ? count / kOctet : 0;
  launch_threads(context.stream, octets,
                 octet_kernel<kOutputs, Function>(std::make_index_sequence<kInputs>{}), all,
                 Items{0, octets}, function);
  launch_threads(context.stream, count - octets * kOctet,
                 map_each_value<kOutputs, kInputs, Function>, all, Items{octets * kOctet, count},
                 function);
}

template <size_t kOutputs, size_t kInputs, class Function>
void map_rows(const Context& context, int64_t /*grain*/, const Tensor (&outputs)[kOutputs],
              const Tensor (&inputs)[kInputs], const Function& function) {
  const Tensor extent = detail::checked_extent(detail::Over::rows, outputs, inputs);
  const int64_t rows = detail::items_of(detail::Over::rows, extent);
  if (rows == 0) return;
  launch_threads(context.stream, rows * kWarpLanes, map_each_row<kOutputs, kInputs, Function>,
                 operands_of(detail::Over::rows, extent, outputs, inputs), Items{0, rows},
                 function);
}

}  // namespace kit

LATENTOPS_ISA_END
