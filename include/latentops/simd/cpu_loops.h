// map_values and map_rows on a CPU. latentops/simd.h says what they do.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "latentops/loops.h"
#include "latentops/simd/operands.h"
#include "latentops/simd/runs.h"

LATENTOPS_ISA_BEGIN

// 0, 1, 2, ...
LATENTOPS_INLINE Real lane_numbers() {
  static constexpr auto kNumbers = [] {
    std::array<float, kRealLanes> numbers{};
    for (size_t i = 0; i < numbers.size(); ++i) numbers[i] = static_cast<float>(i);
    return numbers;
  }();
  return load_real(kNumbers.data(), 0, Whole{});
}

template <int kDistance, int... kLane>
LATENTOPS_INLINE Vec swapped(Vec v, std::integer_sequence<int, kLane...> /*lanes*/) {
  return shuffle<(kLane ^ kDistance)...>(v, v);
}

// A butterfly: each lane is combined with the one at kDistance, and then at half of that.
template <class Reduction, int kDistance = kRealLanes / 2>
LATENTOPS_INLINE Real across_lanes(Real values) {
  if constexpr (kDistance == 0) {
    return filled(values.v[0]);
  } else {
    Real others;
    LATENTOPS_FOR_EACH_CHAIN {
      others.v[i] = swapped<kDistance % kLanes>(values.v[i ^ (kDistance / kLanes)],
                                                std::make_integer_sequence<int, kLanes>{});
    }
    return across_lanes<Reduction, kDistance / 2>(Reduction::of(values, others));
  }
}

// One stretch of all a loop's tensors: a row, or as many values as have even strides.
template <size_t kOutputs, size_t kInputs>
class Row {
 public:
  // `walk` has the tensors of detail::in_order(). `strides` lead from one value to the next.
  using Walk = RowWalk<1 + kOutputs + kInputs>;
  using Tensors = std::array<const Tensor*, 1 + kOutputs + kInputs>;

  LATENTOPS_INLINE Row(const Tensors& tensors, const Walk& walk, detail::Over over, int64_t width,
                       bool streams)
      : width_(width), streams_(streams && width >= kLongRun) {
    for (size_t t = 1; t < tensors.size(); ++t) {
      const Tensor& tensor = *tensors[t];
      const bool is_row = over == detail::Over::rows;
      const Run run =
          run_of(walk.row(t), is_row ? byte_stride(tensor, -1) : walk.stride(t), tensor.dtype);
      if (t > kOutputs) {
        inputs_[t - 1 - kOutputs] = run;
      } else {
        outputs_[t - 1] = run;
        ends_[t - 1] = !tensor ? 0 : is_row ? detail::width_of(tensor) : width;
      }
    }
  }

  LATENTOPS_INLINE int64_t width() const { return width_; }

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
    // Stores could alias the members, for all that the compiler knows, but not this copy.
    const Row own = *this;
    const int64_t end = *std::ranges::max_element(own.ends_);
    // In a long run a short first step aligns the stores, so that none is split between cache
    // lines.
    const int64_t first_step = end >= kLongRun ? values_to_alignment(own.outputs_[0]) : 0;
    bool streams[kOutputs];
    for (size_t i = 0; i < kOutputs; ++i)
      streams[i] = own.streams_ && values_to_alignment(own.outputs_[i]) == first_step;
    int64_t step = first_step > 0 ? first_step : kRealLanes;
    for (int64_t at = 0; at < end; at += step, step = kRealLanes) {
      const auto results = as_outputs(own.apply(function, at, std::min(step, width_ - at), kEach));
      static_assert(sizeof results == kOutputs * sizeof(Real),
                    "the function must return a Real for each output, as in Outputs{a, b}");
#pragma GCC unroll 8
      for (size_t i = 0; i < kOutputs; ++i) {
        const int64_t count = std::min(step, own.ends_[i] - at);
        if (count > 0) store_to(own.outputs_[i], at, count, results.values[i], streams[i]);
      }
    }
    if (own.streams_) fence_streams();
  }

 private:
  static constexpr int64_t kLongRun = 16 * kRealLanes;
  static constexpr auto kEach = std::make_index_sequence<kInputs>{};

  LATENTOPS_INLINE static int64_t values_to_alignment(const Run& run) {
    const auto bytes = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(run.first) % kVectorBytes);
    return run.type == DType::fp32 ? bytes / 4 : bytes / 2;
  }

  template <class Function, size_t... kInput>
  LATENTOPS_INLINE auto apply(Function& function, int64_t at, int64_t count,
                              std::index_sequence<kInput...> /*inputs*/) const {
    return function(load_from(inputs_[kInput], at, count)...);
  }

  // Each lane takes every kRealLanes-th value, so the order of a sum depends on the width alone.
  template <class Reduction, class Function>
  LATENTOPS_INLINE Real reduce(Function& function) const {
    Real total = Reduction::kIdentity;
    for (int64_t at = 0; at < width_; at += kRealLanes) {
      const int64_t count = std::min(kRealLanes, width_ - at);
      Real terms = apply(function, at, count, kEach);
      if (count < kRealLanes) [[unlikely]]
        terms = where(lane_numbers() < static_cast<float>(count), terms, Reduction::kIdentity);
      total = Reduction::of(total, terms);
    }
    return across_lanes<Reduction>(total);
  }

  Run outputs_[kOutputs];
  Run inputs_[kInputs];
  int64_t ends_[kOutputs];  // the values that each output takes: all, one, or none if it is absent
  int64_t width_;
  bool streams_;
};

// One thread's share of values, or of rows. All that the function calls is compiled into it.
template <detail::Over kOver, class Stretch, class Function>
[[gnu::flatten, gnu::noinline]] void map_share(const typename Stretch::Tensors& tensors,
                                               Function function, int64_t begin, int64_t end,
                                               bool streams) {
  constexpr bool kIsRows = kOver == detail::Over::rows;
  for (typename Stretch::Walk walk(tensors, begin, kIsRows ? -2 : -1); begin < end;) {
    const int64_t items = kIsRows ? 1 : std::min(walk.run(), end - begin);
    const Stretch stretch(tensors, walk, kOver, kIsRows ? tensors[0]->shape[-1] : items, streams);
    if constexpr (kIsRows) {
      function(stretch);
    } else {
      stretch.store(function);
    }
    walk.advance(items);
    begin += items;
  }
}

template <detail::Over kOver, size_t kOutputs, size_t kInputs, class Function>
void map_shares(const Context& context, int64_t grain, const Tensor (&outputs)[kOutputs],
                const Tensor (&inputs)[kInputs], const Function& function) {
  const Tensor extent = detail::checked_extent(kOver, outputs, inputs);
  const int64_t items = detail::items_of(kOver, extent);
  if (items == 0) return;
  int64_t bytes = 0;
  for (const Tensor& each : outputs) bytes += each.elements() * size_of(each.dtype);
  const auto tensors = detail::in_order(extent, outputs, inputs);
  const auto workers =
      std::min<int64_t>(items, workers_with(grain, extent.elements(), context.threads));
  parallel_for(context, static_cast<int>(workers), items,
               [&](int /*worker*/, int64_t begin, int64_t end) {
                 map_share<kOver, Row<kOutputs, kInputs>>(tensors, function, begin, end,
                                                          bytes >= context.stream_from_bytes);
               });
}

inline namespace kit {

template <size_t kOutputs, size_t kInputs, class Function>
void map_values(const Context& context, int64_t grain, const Tensor (&outputs)[kOutputs],
                const Tensor (&inputs)[kInputs], const Function& function) {
  map_shares<detail::Over::values>(context, grain, outputs, inputs, function);
}

template <size_t kOutputs, size_t kInputs, class Function>
void map_rows(const Context& context, int64_t grain, const Tensor (&outputs)[kOutputs],
              const Tensor (&inputs)[kInputs], const Function& function) {
  map_shares<detail::Over::rows>(context, grain, outputs, inputs, function);
}

}  // namespace kit

LATENTOPS_ISA_END
