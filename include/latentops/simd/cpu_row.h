// The passes over a row on a CPU, of which both of the loops are made.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "latentops/loops.h"
#include "latentops/simd/cursor.h"
#include "latentops/simd/operands.h"

LATENTOPS_ISA_BEGIN

// 0, 1, 2, ... up to a Real's length.
alignas(kVectorBytes) inline constexpr auto kCounting = [] {
  std::array<float, kRealLanes> numbers{};
  for (size_t i = 0; i < numbers.size(); ++i) numbers[i] = static_cast<float>(i);
  return numbers;
}();

// A butterfly in each vector: every lane is combined with the one at kDistance, then at half of
// that.
template <class Reduction, int kDistance, int... kLane>
LATENTOPS_INLINE Real across_lanes(Real values, std::integer_sequence<int, kLane...> lanes) {
  if constexpr (kDistance == 0) {
    return values;
  } else {
    Real others;
    LATENTOPS_FOR_EACH_CHAIN others.v[i] = shuffle<(kLane ^ kDistance)...>(values.v[i], Vec{});
    return across_lanes<Reduction, kDistance / 2>(Reduction::of(values, others), lanes);
  }
}

template <class Reduction>
LATENTOPS_INLINE Real across_chains(Real values) {
  Real all = filled(values.v[0]);
#pragma GCC unroll 4
  for (int i = 1; i < kChains; ++i) all = Reduction::of(all, filled(values.v[i]));
  return all;
}

// Rows up to this width go side by side.
inline constexpr int64_t kShortRow = 512;

// One of a loop's tensors, at the present row.
struct LoopTensor {
  Strided values{};
  DType type = DType::none;
  int64_t size = 0;            // of a value, in bytes
  int64_t prefetch_bytes = 0;  // how far ahead: the next row in map_rows, and 4 KiB in map_values
  bool is_narrow = false;      // an output with one value for each row
  bool is_in_place = false;    // an output that is an input too
  bool is_staged = false;
};

// A pass takes whole Reals only. If the width is no multiple of a step, the last step overlaps the
// one before it. Values that cannot be reached in that way are *staged*: a chunk of them is copied
// to or from a buffer. So the inner loop has no tail, and no call that would spill its constants.
//
// A long row fills a Real with neighbouring vectors. Short rows are taken *side by side*, a vector
// from each, so that they waste few lanes, and their sums do not wait for one another.
template <size_t kOutputs, size_t kInputs>
class Row {
 public:
  static constexpr size_t kOperands = kOutputs + kInputs;    // in that order
  using Tensors = std::array<const Tensor*, 1 + kOperands>;  // from detail::in_order()
  using Walk = RowWalk<1 + kOperands>;

  // A loop's function gets a const Row, and so cannot use this or the next two.
  [[gnu::noinline]] Row(detail::Over over, const Tensors& tensors, const Walk& walk, bool streams)
      : is_over_rows_(over == detail::Over::rows),
        may_stream_(kCanStream && streams),
        may_prefetch_(tensors[0]->elements() >= kLargeLoop) {
    for (size_t t = 0; t < kOperands; ++t) {
      const Tensor& tensor = *tensors[1 + t];
      const bool is_output = t < kOutputs && tensor;
      const auto is_it = [&](const Tensor* input) { return input->data == tensor.data; };
      operands_[t] = {
          .values = {nullptr, is_over_rows_ ? byte_stride(tensor, -1) : walk.stride(1 + t), 0},
          .type = tensor.dtype,
          .size = size_of(tensor.dtype),
          .prefetch_bytes = is_over_rows_ ? walk.stride(1 + t) : 4096,
          .is_narrow = is_output && detail::width_of(tensor) != detail::width_of(*tensors[0]),
          .is_in_place = is_output && std::any_of(tensors.end() - kInputs, tensors.end(), is_it)};
      has_wide_output_ |= is_output && !operands_[t].is_narrow;
    }
  }

  [[gnu::noinline]] void set_width(int64_t width) {
    width_ = width;
    step_ = is_over_rows_ && width <= kShortRow ? kLanes : kRealLanes;
    has_staged_ = false;
    for (LoopTensor& each : operands_) {
      // A step that overlaps would read what an output in place has already overwritten.
      const bool is_direct = each.values.stride == each.size && width >= step_ && !each.is_in_place;
      each.is_staged = each.type != DType::none && !is_direct;
      has_staged_ |= each.is_staged;
    }
    // Lanes past a short row's end come from the buffers. Leftovers could be subnormal, and so
    // slow.
    for (size_t t = kOutputs; width < step_ && t < kOperands; ++t) {
      for (int64_t i = 0; i < (is_side_by_side() ? kChains : 1); ++i)
        std::fill_n(buffers_[t] + i * kPitch, step_, 0.0F);
    }
  }

  // Becomes the walk's present row, or the next few side by side. Returns how many it has taken.
  LATENTOPS_INLINE int move_to(const Walk& walk, int64_t rows_left) {
    rows_ = is_side_by_side() && rows_left >= kChains ? kChains : 1;
    staged_from_ = -1;
#pragma GCC unroll 16
    for (size_t t = 0; t < kOperands; ++t) {
      operands_[t].values.first = walk.row(1 + t);
      operands_[t].values.row_stride = rows_ == 1 ? 0 : walk.stride(1 + t);
    }
    return rows_;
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
    const int64_t step = step_;
    const bool is_long_and_direct = width_ > kShortRow && !has_staged_;
    const bool streams = may_stream_ && is_long_and_direct;
    const bool prefetches = may_prefetch_ && is_long_and_direct;
    // A row of no width still has one chunk, which gives a narrow output its value.
    for (int64_t begin = 0, count = 0;; begin += count) {
      count = chunk_from(begin);
      const Cursors cursors = cursors_at(begin, count);
      const int64_t last = std::max<int64_t>(count - step, 0);
      for (int64_t next = first_step(cursors[0], count);; next += step) {
        const int64_t at = std::clamp<int64_t>(next, 0, last);
        if (prefetches) prefetch_inputs(cursors, at);
        const auto results = as_outputs(apply(function, cursors, at, kEachInput));
        static_assert(sizeof results == kOutputs * sizeof(Real),
                      "the function must return a Real for each output, as in Outputs{a, b}");
#pragma GCC unroll 8
        for (size_t i = 0; i < kOutputs; ++i) cursors[i].write(at, results.values[i], streams);
        if (at == last) break;
      }
      const bool is_last = begin + count == width_ || !has_wide_output_;
      if (has_staged_) [[unlikely]]
        write_back(begin, count, is_last);
      if (is_last) return;
    }
  }

 private:
  using Cursors = std::array<Cursor, kOperands>;
  // A loop with this many values probably finds them outside the core's own caches.
  static constexpr int64_t kLargeLoop = 1 << 20;
  static constexpr int64_t kChunk = 1024;                       // values, over all of a Real's rows
  static constexpr int64_t kPitch = kChunk / kChains + kLanes;  // of a buffer's rows, in floats
  static constexpr auto kEachInput = std::make_index_sequence<kInputs>{};

  LATENTOPS_INLINE bool is_side_by_side() const { return step_ == kLanes; }

  LATENTOPS_INLINE int64_t chunk_from(int64_t begin) const {
    const int64_t chunk = is_side_by_side() ? kChunk / kChains : kChunk;
    return has_staged_ && width_ - begin >= chunk + step_ ? chunk : width_ - begin;
  }

  LATENTOPS_INLINE Strided buffer_of(size_t t) const {
    return {reinterpret_cast<std::byte*>(buffers_[t]), operands_[t].size,
            rows_ == 1 ? 0 : kPitch * int64_t{sizeof(float)}};
  }

  LATENTOPS_INLINE Strided values_from(size_t t, int64_t begin) const {
    const Strided& all = operands_[t].values;
    return {all.first + begin * all.stride, all.stride, all.row_stride};
  }

  LATENTOPS_INLINE Cursors cursors_at(int64_t begin, int64_t count) const {
    if (has_staged_) [[unlikely]]
      stage(begin, count);
    Cursors cursors;
#pragma GCC unroll 16
    for (size_t t = 0; t < kOperands; ++t) {
      const Strided where = operands_[t].is_staged ? buffer_of(t) : values_from(t, begin);
      cursors[t] = {where.first, is_side_by_side() ? where.row_stride : kLanes * operands_[t].size,
                    operands_[t].type};
      // Its buffer keeps the first chunk's value.
      if (t < kOutputs && begin > 0 && operands_[t].is_narrow) cursors[t].type = DType::none;
    }
    return cursors;
  }

  [[gnu::noinline]] void stage(int64_t begin, int64_t count) const {
    if (staged_from_ == begin) return;  // The passes over a short row share one copy.
    for (size_t t = kOutputs; t < kOperands; ++t) {
      if (operands_[t].is_staged)
        copy_values(buffer_of(t), values_from(t, begin), operands_[t].size, rows_, count);
    }
    staged_from_ = begin;
  }

  // A narrow output waits for the last chunk, since each chunk may read it as an input.
  [[gnu::noinline]] void write_back(int64_t begin, int64_t count, bool is_last) const {
    for (size_t t = 0; t < kOutputs; ++t) {
      const LoopTensor& output = operands_[t];
      if (output.is_in_place) staged_from_ = -1;
      if (output.is_staged && (is_last || !output.is_narrow))
        copy_values(values_from(t, begin), buffer_of(t), output.size, rows_,
                    output.is_narrow ? 1 : count);
    }
  }

  // The first pass over a row would otherwise wait for memory, with no arithmetic to hide that.
  LATENTOPS_INLINE void prefetch_inputs(const Cursors& cursors, int64_t at) const {
#pragma GCC unroll 8
    for (size_t t = kOutputs; t < kOperands; ++t) {
      const LoopTensor& input = operands_[t];
      const auto* const ahead =
          bytes_after(cursors[t].first, at * input.size + input.prefetch_bytes);
      for (int64_t line = 0; line < kRealLanes * input.size; line += kLineBytes)
        __builtin_prefetch(bytes_after(ahead, line), /*rw=*/0, /*locality=*/2);
    }
  }

  // In a long row the steps after the first are aligned, so that no store is split between lines.
  // For that the first step starts before the row. It is moved to 0, and overlaps the second.
  LATENTOPS_INLINE static int64_t first_step(const Cursor& output, int64_t count) {
    const auto past =
        static_cast<int64_t>(reinterpret_cast<uintptr_t>(output.first) % kVectorBytes);
    return count <= kShortRow ? 0 : output.type == DType::fp32 ? -past / 4 : -past / 2;
  }

  template <class Function, size_t... kInput>
  LATENTOPS_INLINE static auto apply(Function& function, const Cursors& cursors, int64_t at,
                                     std::index_sequence<kInput...> /*inputs*/) {
    static_assert(std::is_invocable_v<Function&, decltype(cursors[kInput].read(0))...>,
                  "the function must take a Real for each input");
    return function(cursors[kOutputs + kInput].read(at)...);
  }

  // Which value each lane takes, and so the order of a sum, depends on the width alone.
  template <class Reduction, class Function>
  LATENTOPS_INLINE Real reduce(Function& function) const {
    const int64_t step = step_;
    Real total = Reduction::kIdentity;
    for (int64_t begin = 0, count = 0; begin < width_; begin += count) {
      count = chunk_from(begin);
      const Cursors cursors = cursors_at(begin, count);
      const int64_t last = std::max<int64_t>(count - step, 0);
      for (int64_t next = 0; next < count; next += step) {
        const int64_t at = std::min(next, last);
        Real terms = apply(function, cursors, at, kEachInput);
        if (next + step > count) [[unlikely]]
          terms = where(lanes_between(next - at, count - at), terms, Reduction::kIdentity);
        total = Reduction::of(total, terms);
      }
    }
    if (!is_side_by_side()) total = across_chains<Reduction>(total);
    return across_lanes<Reduction, kLanes / 2>(total, std::make_integer_sequence<int, kLanes>{});
  }

  LATENTOPS_INLINE Mask lanes_between(int64_t first, int64_t end) const {
    Real lanes;
    LATENTOPS_FOR_EACH_CHAIN lanes.v[i] = load(&kCounting[is_side_by_side() ? 0 : i * kLanes]);
    return lanes >= static_cast<float>(first) && lanes < static_cast<float>(end);
  }

  LoopTensor operands_[kOperands];
  bool is_over_rows_;
  bool may_stream_;
  bool may_prefetch_;
  bool has_staged_ = false;
  bool has_wide_output_ = false;
  int rows_ = 1;  // or kChains. Side by side, a single row is in every vector.
  int64_t width_ = -1;
  int64_t step_ = 0;                  // along a row
  mutable int64_t staged_from_ = -1;  // the chunk that the inputs' buffers hold, if any
  // The last chunk of a row takes in a remainder of less than a step.
  alignas(kVectorBytes) mutable float buffers_[kOperands][kChunk + kRealLanes];
};

LATENTOPS_ISA_END
