// What happens to x before a product, and to the sums after it.
#pragma once

#include <algorithm>
#include <cmath>

#include "cpu/codec/quantise.h"
#include "cpu/simd/functions.h"
#include "weights/cpu/simd/blocks.h"

LATENTOPS_ISA_BEGIN

inline constexpr int kBlockVectors = kBlockColumns / kLanes;

inline void round_blocks(const float* x, int64_t blocks, Coding coding, RoundedBlock* to,
                         int64_t stride) {
  for (int64_t block = 0; block < blocks; ++block, x += kBlockColumns, to += stride) {
    const float largest = largest_magnitude(x, kBlockColumns);
    if (largest < weights::kLeastRounded || !std::isfinite(largest)) [[unlikely]] {
      *to = {};
      to->scale = largest < kInfinity ? 0 : NAN;
      continue;
    }
    const Vec inverse = splat(127 / largest);
    Vec whole[kBlockVectors];
    Vec halves[2] = {};
    LATENTOPS_UNROLLED
    for (int v = 0; v < kBlockVectors; ++v) {
      whole[v] = load(x + v * kLanes) * inverse + 0x1.8p23F - 0x1.8p23F;  // to the nearest
      halves[2 * v / kBlockVectors] += whole[v];
    }
    LATENTOPS_UNROLLED
    for (int v = 0; v < kBlockVectors; v += 4) {
      const auto code = [&](int i) { return &whole[(v + i) % kBlockVectors]; };
      const Packed bytes = saturate_to_bytes(
          __builtin_convertvector(*code(0), Ints), __builtin_convertvector(*code(1), Ints),
          __builtin_convertvector(*code(2), Ints), __builtin_convertvector(*code(3), Ints));
      std::memcpy(&to->codes[v * kLanes], &bytes, std::min<int64_t>(kVectorBytes, kBlockColumns));
    }
    const Four totals = sums(halves[0], halves[1], Vec{}, Vec{});
    const float total = totals[0] + totals[1];
    to->scale = largest / 127;
    to->sum = total * to->scale;
    to->corrections = {-coding.offset * static_cast<int32_t>(coding.parts == 2 ? totals[0] : total),
                       -coding.offset * static_cast<int32_t>(totals[1])};
  }
}

inline void apply_gate(const float* gate, const float* up, int64_t half, int tokens, float limit,
                       float* hidden) {
  const int vectors = tokens * kBlockVectors;
  for (int first = 0; first < vectors; first += kChains) {
    Real gates;
    Real ups;
    LATENTOPS_UNROLLED
    for (int i = 0; i < kChains; ++i) {
      const int v = std::min(first + i, vectors - 1);
      const int64_t column = v % kBlockVectors * kLanes;
      const int64_t at = v / kBlockVectors * weights::kSumsPitch + column / kPanelRows * half +
                         column % kPanelRows;
      gates.v[i] = load(gate + at);
      ups.v[i] = load(up + at);
    }
    const Real result =
        activate<Activation::silu>(at_most(gates, limit)) * within(ups, -limit, limit);
    LATENTOPS_UNROLLED
    for (int i = 0; i < kChains; ++i) {
      if (first + i < vectors) store(hidden + (first + i) * kLanes, result.v[i]);
    }
  }
}

template <class End>
LATENTOPS_INLINE Vec biased_sums(const float* sums, const float* bias, int64_t at, End end) {
  return bias != nullptr ? load(sums, at, end) + load(bias, at, end) : load(sums, at, end);
}

// A vector of T.
template <class T, class End>
LATENTOPS_INLINE Packed rounded_sums(const float* sums, const float* bias, int64_t at, End end) {
  const Vec first = biased_sums(sums, bias, at, end);
  return sizeof(T) == 2 ? pack<T>({first, biased_sums(sums, bias, at + kLanes, end)})
                        : Packed(first);
}

// Usually it is one panel's sums, which are too few for a Real.
template <class T>
LATENTOPS_INLINE void store_sums_as(const float* sums, const float* bias, int64_t count,
                                    std::byte* to) {
  constexpr int64_t kSize = sizeof(T);
  constexpr int64_t kStep = kVectorBytes / kSize;
  int64_t at = 0;
  for (; at + kStep <= count; at += kStep)
    store(to + at * kSize, rounded_sums<T>(sums, bias, at, Whole{}));
  if (at < count)
    store_first(to + at * kSize, rounded_sums<T>(sums, bias, at, count), (count - at) * kSize);
}

template <class T>
void store_patch_as(const float* sums, const float* bias, const weights::Patch& given) {
  const weights::Patch to = given;  // The stores cannot alias a copy.
  for (int64_t t = 0; t < to.tokens; ++t)
    store_sums_as<T>(sums + t * weights::kSumsPitch, bias, to.columns, to.data + t * to.stride);
}

inline void store_patch(const float* sums, const float* bias, const weights::Patch& to) {
  visit_float(to.type, []<class T>(T) { return store_patch_as<T>; })(sums, bias, to);
}

inline void store_sums_in(const float* sums, const float* bias, int64_t count, DType type,
                          std::byte* to) {
  store_patch(sums, bias, {type, to, 0, 1, count});
}

inline void copy_patch(const weights::Patch& given, float* sums) {
  const weights::Patch patch = given;  // The stores cannot alias a copy.
  for (int64_t at = 0; at < patch.columns; at += kLanes) {
    const auto* const from = reinterpret_cast<const float*>(patch.data) + at;
    for (int64_t t = 0; t < patch.tokens; ++t)
      store(sums + t * weights::kSumsPitch + at, load(bytes_after(from, t * patch.stride)));
  }
}

template <class T>
void add_patch_of(const weights::Patch& given, float* sums) {
  const weights::Patch patch = given;  // The stores cannot alias a copy.
  const int64_t end = patch.columns;
  for (int64_t t = 0; t < patch.tokens; ++t, sums += weights::kSumsPitch) {
    const auto* const row = reinterpret_cast<const T*>(patch.data + t * patch.stride);
    int64_t at = 0;
    for (; at + kLanes <= end; at += kLanes)
      store(sums + at, load(sums + at) + load(row, at, Whole{}));
    if (at < end) store(sums, at, end, load(sums, at, end) + load(row, at, end));
  }
}

inline void add_patch(const weights::Patch& patch, float* sums) {
  visit_float(patch.type, []<class T>(T) { return add_patch_of<T>; })(patch, sums);
}

// `columns` is a whole number of pairs of panels, which may be only half a Real. So a Real takes
// its vectors from two tokens.
inline void activate_sums(Nonlinearity nonlinearity, const float* bias, int tokens, int64_t columns,
                          float* sums) {
  for (int t = 0; t < tokens; t += 2) {
    float* const rows[] = {sums + t * weights::kSumsPitch,
                           sums + std::min(t + 1, tokens - 1) * weights::kSumsPitch};
    for (int64_t at = 0; at < columns; at += kChains / 2 * kLanes) {
      Real values;
      LATENTOPS_UNROLLED
      for (int i = 0; i < kChains; ++i)
        values.v[i] = biased_sums(rows[i % 2], bias, at + i / 2 * kLanes, Whole{});
      values = activate(nonlinearity, values);
      LATENTOPS_UNROLLED
      for (int i = 0; i < kChains; ++i) store(rows[i % 2] + at + i / 2 * kLanes, values.v[i]);
    }
  }
}

LATENTOPS_ISA_END
