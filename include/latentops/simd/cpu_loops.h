// map_values and map_rows on a CPU. latentops/simd.h says what they do.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "latentops/loops.h"
#include "latentops/simd/cpu_row.h"
#include "latentops/simd/operands.h"

LATENTOPS_ISA_BEGIN

// One thread's rows, or its values. In map_values, a row is the longest run with one constant
// stride in every tensor. All that the function calls is compiled into this, for this instruction
// set.
template <class AnyRow, class Function>
[[gnu::flatten, gnu::noinline]] void map_share(detail::Over over,
                                               const typename AnyRow::Tensors& tensors,
                                               typename AnyRow::Walk& walk, int64_t left,
                                               bool streams, const Function& given) {
  static_assert(std::is_void_v<decltype(given(std::declval<const AnyRow&>()))>,
                "a row's function returns nothing, and gives its results to row.store");
  // A copy lets captured values stay in registers, since a store might alias the original.
  const Function function = given;
  const bool is_over_rows = over == detail::Over::rows;
  AnyRow row(over, tensors, walk, streams);
  while (left > 0) {
    const int64_t run = std::min(walk.run(), left);
    const int64_t width = is_over_rows ? tensors[0]->shape[-1] : run;
    if (width != row.width()) row.set_width(width);
    const int rows = row.move_to(walk, run);
    function(std::as_const(row));
    walk.advance(is_over_rows ? rows : run);
    left -= is_over_rows ? rows : run;
  }
  if (streams) fence_streams();
}

template <size_t kOutputs, size_t kInputs, class Function>
void map_shares(const Context& context, int64_t grain, detail::Over over, const Tensor& extent,
                const Tensor (&outputs)[kOutputs], const Tensor (&inputs)[kInputs],
                const Function& function) {
  const int64_t items = detail::items_of(over, extent);
  if (items == 0) return;
  int64_t bytes = 0;
  for (const Tensor& each : outputs) bytes += each.elements() * size_of(each.dtype);
  const auto tensors = detail::in_order(extent, outputs, inputs);
  const auto threads = static_cast<int>(std::min<int64_t>(items, context.threads));
  parallel_for(context, workers_with(grain, extent.elements(), threads), items,
               [&](int /*worker*/, int64_t begin, int64_t end) {
                 RowWalk walk(tensors, begin, over == detail::Over::rows ? -2 : -1);
                 map_share<Row<kOutputs, kInputs>>(over, tensors, walk, end - begin,
                                                   bytes >= context.stream_from_bytes, function);
               });
}

template <class Function>
struct Storing {
  template <class AnyRow>
  LATENTOPS_INLINE void operator()(const AnyRow& row) const {
    row.store(function);
  }

  Function function;
};

namespace kit {

template <size_t kOutputs, size_t kInputs, class Function>
void map_values(const Context& context, int64_t grain, const Tensor (&outputs)[kOutputs],
                const Tensor (&inputs)[kInputs], const Function& function) {
  const Tensor extent = detail::checked_extent(detail::Over::values, outputs, inputs);
  if (extent.elements() == 0) return;
  // Where strides cut the values into short rows, those too are faster side by side.
  const int64_t run = RowWalk(detail::in_order(extent, outputs, inputs), 0, -1).run();
  const bool has_short_rows = run <= kShortRow && run == detail::width_of(extent) &&
                              extent.rank() > 1 && extent.shape[-2] >= kChains;
  map_shares(context, grain, has_short_rows ? detail::Over::rows : detail::Over::values, extent,
             outputs, inputs, Storing<Function>{function});
}

template <size_t kOutputs, size_t kInputs, class Function>
void map_rows(const Context& context, int64_t grain, const Tensor (&outputs)[kOutputs],
              const Tensor (&inputs)[kInputs], const Function& function) {
  const Tensor extent = detail::checked_extent(detail::Over::rows, outputs, inputs);
  map_shares(context, grain, detail::Over::rows, extent, outputs, inputs, function);
}

}  // namespace kit

LATENTOPS_ISA_END
