// The kernel that stores fp32 rows as 8-bit values, with a scale for each group.
#pragma once

#include <bit>

#include "cpu/codec.h"
#include "cpu/simd/simd.h"

LATENTOPS_ISA_BEGIN

// Magnitudes order as integers do, and NaN is then the largest.
LATENTOPS_INLINE Ints larger_magnitude(Vec value, Ints so_far) {
  const Ints magnitude = Ints(value) & 0x7fffffff;
  return magnitude > so_far ? magnitude : so_far;
}

template <int kDistance, int... kLane>
LATENTOPS_INLINE int32_t largest_lane(Ints v, std::integer_sequence<int, kLane...> lanes) {
  if constexpr (kDistance == 0) {
    return v[0];
  } else {
    const Ints other = shuffle<(kLane ^ kDistance)...>(v, v);
    return largest_lane<kDistance / 2>(v > other ? v : other, lanes);
  }
}

LATENTOPS_INLINE float largest_magnitude(const float* x, int64_t width) {
  Ints largest{};
  int64_t at = 0;
#pragma GCC unroll 4
  for (; at + kLanes <= width; at += kLanes) largest = larger_magnitude(load(x + at), largest);
  if (at < width) largest = larger_magnitude(load(x, at, width), largest);
  return std::bit_cast<float>(largest_lane<kLanes / 2>(largest, kEachLane));
}

template <class To, class End>
LATENTOPS_INLINE Packed quantise(const float* x, int64_t at, End end, float factor) {
  const Two low = load_two(x, at, end);
  const Two high = load_two(x, at + 2 * kLanes, end);
  return pack<To>({low.a * factor, low.b * factor}, {high.a * factor, high.b * factor});
}

template <class To>
void quantise_groups(StoreJob& job, int first, int count) {
  constexpr DType kType = std::is_same_v<To, int8_t> ? DType::int8 : DType::fp8_e4m3fn;
  const int64_t width = job.group_width;
  for (int64_t group = 0; group * width < job.width; ++group) {
    // All the rows' scales first, so that their divisions overlap.
    float factors[kRowGroup];
    for (int r = first; r < first + count; ++r) {
      if (job.to[r] == nullptr) continue;
      const float largest = largest_magnitude(job.x.row<float>(r) + group * width, width);
      const float scale = scale_for_group(kType, largest, job.least_scale);
      store(job.scales_to[r] + group * sizeof(float), scale);
      factors[r - first] = scale < 0x1p-127F ? 0 : 1 / scale;
    }
    for (int r = first; r < first + count; ++r) {
      if (job.to[r] == nullptr) continue;
      const float* x = job.x.row<float>(r) + group * width;
      std::byte* to = job.to[r] + group * width;
      const float factor = factors[r - first];
      int64_t at = 0;
      for (; at + kVectorBytes <= width; at += kVectorBytes)
        store(to + at, quantise<To>(x, at, Whole{}, factor));
      if (at < width) store_first(to + at, quantise<To>(x, at, width, factor), width - at);
    }
  }
}

inline StoreRows pick_quantise_groups(DType to) {
  return to == DType::int8 ? quantise_groups<int8_t> : quantise_groups<Fp8E4M3>;
}

LATENTOPS_ISA_END
