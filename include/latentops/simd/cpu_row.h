// The passes over a row on a CPU, of which both of the loops are made.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "latentops/simd/cursor.h"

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

// One of a loop's tensors, at the present row.
struct LoopTensor {
  Strided values;
  DType type;
  int64_t size;      // of a value, in bytes
  int64_t ahead;     // how many bytes on to prefetch: to the next row, or over values a few lines
  bool is_narrow;    // an output with one value for each row
  bool is_in_place;  // an output that is an input too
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
  static constexpr size_t kOperands = kOutputs + kInputs;  // in that order
  static constexpr int64_t kChunk = 1024;                  // values, over all of a Real's rows

  // The last chunk of a row takes in a remainder of less than a step.
  struct Buffers {
    alignas(kVectorBytes) float values[kOperands][kChunk + kRealLanes];
  };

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
    const bool streams = streams_;
    const bool prefetches = prefetches_;
    int64_t begin = 0;
    do {  // A row of no width still has a value for a narrow output.
      const int64_t count = chunk_from(begin);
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
      if (has_staged_) [[unlikely]]
        write_back(begin, count);
      begin += count;
    } while (begin < width_ && has_wide_output_);
  }

 private:
  template <size_t, size_t>
  friend class Share;

  using Cursors = std::array<Cursor, kOperands>;
  static constexpr int64_t kPitch = kChunk / kChains + kLanes;  // of a buffer's rows, in floats
  static constexpr auto kEachInput = std::make_index_sequence<kInputs>{};

  LATENTOPS_INLINE bool is_side_by_side() const { return step_ == kLanes; }

  LATENTOPS_INLINE int64_t chunk_from(int64_t begin) const {
    const int64_t chunk = is_side_by_side() ? kChunk / kChains : kChunk;
    return has_staged_ && width_ - begin >= chunk + step_ ? chunk : width_ - begin;
  }

  LATENTOPS_INLINE Strided buffer_of(size_t t) const {
    return {reinterpret_cast<std::byte*>(buffers_->values[t]), operands_[t].size,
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
      const Strided where = is_staged_[t] ? buffer_of(t) : values_from(t, begin);
      cursors[t] = {where.first, is_side_by_side() ? where.row_stride : kLanes * operands_[t].size,
                    operands_[t].type};
    }
    return cursors;
  }

  void clear_first_step() {
    for (size_t t = kOutputs; t < kOperands; ++t) {
      for (int64_t i = 0; i < (is_side_by_side() ? kChains : 1); ++i)
        std::fill_n(buffers_->values[t] + i * kPitch, step_, 0.0F);
    }
  }

  [[gnu::noinline]] void stage(int64_t begin, int64_t count) const {
    if (staged_from_ == begin) return;  // The passes over a short row share one copy.
    for (size_t t = kOutputs; t < kOperands; ++t) {
      if (is_staged_[t])
        copy_values(buffer_of(t), values_from(t, begin), operands_[t].size, rows_, count);
    }
    staged_from_ = begin;
  }

  [[gnu::noinline]] void write_back(int64_t begin, int64_t count) const {
    for (size_t t = 0; t < kOutputs; ++t) {
      const LoopTensor& output = operands_[t];
      if (output.is_in_place) staged_from_ = -1;
      if (!is_staged_[t] || (output.is_narrow && begin > 0)) continue;
      copy_values(values_from(t, begin), buffer_of(t), output.size, rows_,
                  output.is_narrow ? 1 : count);
    }
  }

  // The first pass over a row would otherwise wait for memory, with no arithmetic to hide that.
  LATENTOPS_INLINE void prefetch_inputs(const Cursors& cursors, int64_t at) const {
#pragma GCC unroll 8
    for (size_t t = kOutputs; t < kOperands; ++t) {
      const LoopTensor& input = operands_[t];
      const std::byte* const ahead = bytes_after(cursors[t].first, at * input.size + input.ahead);
      for (int64_t line = 0; line < kRealLanes * 4; line += kLineBytes)
        __builtin_prefetch(bytes_after(ahead, line * input.size / 4), /*rw=*/0, /*locality=*/2);
    }
  }

  // In a long row the steps after the first are aligned, so that no store is split between lines.
  LATENTOPS_INLINE static int64_t first_step(const Cursor& output, int64_t count) {
    const auto past =
        static_cast<int64_t>(reinterpret_cast<uintptr_t>(output.first) % kVectorBytes);
    return count < 16 * kRealLanes ? 0 : output.type == DType::fp32 ? -past / 4 : -past / 2;
  }

  template <class Function, size_t... kInput>
  LATENTOPS_INLINE static auto apply(Function& function, const Cursors& cursors, int64_t at,
                                     std::index_sequence<kInput...> /*inputs*/) {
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
  bool is_staged_[kOperands];
  bool has_staged_;
  bool has_wide_output_;
  bool streams_;
  bool prefetches_;
  int rows_;  // kChains or 1. Side by side, a single row is in every vector.
  int64_t width_;
  int64_t step_;  // along a row
  Buffers* buffers_;
  mutable int64_t staged_from_;  // the chunk that the inputs' buffers hold, or -1
};

LATENTOPS_ISA_END
