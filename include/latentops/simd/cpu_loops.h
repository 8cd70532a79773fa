// map_values and map_rows on a CPU. latentops/simd.h says what they do.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "latentops/loops.h"
#include "latentops/simd/cpu_row.h"
#include "latentops/simd/operands.h"

LATENTOPS_ISA_BEGIN

// Rows up to this width go side by side.
inline constexpr int64_t kShortRow = 512;
// A loop with this many values probably finds them outside the core's own caches.
inline constexpr int64_t kLargeLoop = 1 << 20;
inline constexpr int64_t kPrefetchedBytes = 4096;

// Steps through one thread's share of a loop. Over values, a "row" is as many as have even strides.
template <size_t kOutputs, size_t kInputs>
class Share {
 public:
  using Current = Row<kOutputs, kInputs>;
  using Tensors = std::array<const Tensor*, 1 + Current::kOperands>;  // from detail::in_order()

  Share(detail::Over over, const Tensors& tensors, int64_t begin, int64_t end, bool streams)
      : walk_(tensors, begin, over == detail::Over::rows ? -2 : -1),
        is_over_rows_(over == detail::Over::rows),
        streams_(streams),
        is_large_(tensors[0]->elements() >= kLargeLoop),
        left_(end - begin) {
    row_.buffers_ = &buffers_;
    row_.has_wide_output_ = false;
    const int64_t width = detail::width_of(*tensors[0]);
    for (size_t t = 0; t < Current::kOperands; ++t) {
      const Tensor& tensor = *tensors[1 + t];
      const bool is_output = t < kOutputs && tensor;
      const auto is_it = [&](const Tensor* input) { return input->data == tensor.data; };
      row_.operands_[t] = {
          .values = {nullptr, is_over_rows_ ? byte_stride(tensor, -1) : walk_.stride(1 + t), 0},
          .type = tensor.dtype,
          .size = size_of(tensor.dtype),
          .ahead = is_over_rows_ ? walk_.stride(1 + t) : kPrefetchedBytes,
          .is_narrow = is_output && detail::width_of(tensor) != width,
          .is_in_place = is_output && std::any_of(tensors.end() - kInputs, tensors.end(), is_it)};
      row_.has_wide_output_ |= is_output && !row_.operands_[t].is_narrow;
    }
    set_width(is_over_rows_ ? width : std::min(walk_.run(), left_));
  }

  bool streams() const { return streams_; }

  // Moves on to the next row, or the next few side by side. Returns null at the share's end.
  LATENTOPS_INLINE const Current* next() {
    if (left_ == 0) return nullptr;
    const int64_t run = std::min(walk_.run(), left_);
    if (!is_over_rows_ && run != row_.width_) set_width(run);
    row_.rows_ = row_.is_side_by_side() && run >= kChains ? kChains : 1;
    row_.staged_from_ = -1;
#pragma GCC unroll 16
    for (size_t t = 0; t < Current::kOperands; ++t) {
      row_.operands_[t].values.first = walk_.row(1 + t);
      row_.operands_[t].values.row_stride = row_.rows_ == 1 ? 0 : walk_.stride(1 + t);
    }
    const int64_t taken = is_over_rows_ ? row_.rows_ : run;
    walk_.advance(taken);
    left_ -= taken;
    return &row_;
  }

 private:
  [[gnu::noinline]] void set_width(int64_t width) {
    row_.width_ = width;
    row_.step_ = is_over_rows_ && width <= kShortRow ? kLanes : kRealLanes;
    row_.has_staged_ = false;
    for (size_t t = 0; t < Current::kOperands; ++t) {
      const LoopTensor& each = row_.operands_[t];
      // A step that overlaps would read what an output in place has already overwritten.
      const bool is_direct =
          each.values.stride == each.size && width >= row_.step_ && !each.is_in_place;
      row_.is_staged_[t] = each.type != DType::none && !is_direct;
      row_.has_staged_ |= row_.is_staged_[t];
    }
    row_.streams_ = kCanStream && streams_ && width > kShortRow && !row_.has_staged_;
    row_.prefetches_ = is_large_ && width > kShortRow && !row_.has_staged_;
    // Lanes past a short row's end come from here. Leftovers could be subnormal, and so slow.
    if (width < row_.step_) row_.clear_first_step();
  }

  RowWalk<1 + Current::kOperands> walk_;
  bool is_over_rows_;
  bool streams_;
  bool is_large_;
  int64_t left_;
  Current row_;
  typename Current::Buffers buffers_;
};

// All that the function calls is compiled into this, for this instruction set.
template <class Rows, class Function>
[[gnu::flatten, gnu::noinline]] void map_share(Rows& rows, const Function& given) {
  const Function function =
      given;  // For all the compiler knows, a store could change the original.
  while (const auto* row = rows.next()) function(*row);
  if (rows.streams()) fence_streams();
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
                 Share<kOutputs, kInputs> rows(over, tensors, begin, end,
                                               bytes >= context.stream_from_bytes);
                 map_share(rows, function);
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

inline namespace kit {

template <size_t kOutputs, size_t kInputs, class Function>
void map_values(const Context& context, int64_t grain, const Tensor (&outputs)[kOutputs],
                const Tensor (&inputs)[kInputs], const Function& function) {
  const Tensor extent = detail::checked_extent(detail::Over::values, outputs, inputs);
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
