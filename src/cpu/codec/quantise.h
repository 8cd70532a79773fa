// The kernel that stores fp32 rows as 8-bit or 4-bit values, with a scale for each group.
#pragma once

#include <bit>

#include "core/scales.h"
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

template <DType kType>
LATENTOPS_INLINE void store_group(const float* x, int64_t width, float scale, std::byte* to) {
  if constexpr (kType == kE2M1) {
    // Its scales are no powers of two, so a product with the reciprocal would miss some ties.
    for (int64_t i = 0; i < width / 2; ++i)
      to[i] =
          static_cast<std::byte>(to_e2m1(x[2 * i] / scale) | to_e2m1(x[2 * i + 1] / scale) << 4);
  } else {
    using To = std::conditional_t<kType == DType::int8, int8_t, Fp8E4M3>;
    const float factor = scale < 0x1p-127F ? 0 : 1 / scale;
    int64_t at = 0;
    for (; at + kVectorBytes <= width; at += kVectorBytes)
      store(to + at, quantise<To>(x, at, Whole{}, factor));
    if (at < width) store_first(to + at, quantise<To>(x, at, width, factor), width - at);
  }
}

// A tail is one group of whole steps.
inline void store_bf16_tail(const StoreJob& job, int r) {
  const float* const x = job.x.row<float>(r) + job.body_width;
  std::byte* const to = job.to[r] + job.body_width;
  for (int64_t at = 0; at < job.group_width; at += 2 * kLanes)
    store(to + at * sizeof(Bf16), pack<Bf16>(load_two(x, at, Whole{})));
  job.scales_to[r][job.body_width / job.group_width] = {};
}

template <DType kType>
void quantise_groups(StoreJob& job, int first, int count) {
  const int64_t width = job.group_width;
  const ScaleType scale_type = job.scale_type;
  for (int64_t group = 0; group * width < job.body_width; ++group) {
    // All the rows' scales first, so that their divisions overlap.
    float scales[kRowGroup];
    for (int r = first; r < first + count; ++r) {
      if (job.to[r] == nullptr) continue;
      const float largest = largest_magnitude(job.x.row<float>(r) + group * width, width);
      const uint32_t bits = encode_scale(scale_type, kType, largest, job.least_scale);
      if (scale_type == ScaleType::fp32) {
        store(job.scales_to[r] + group * sizeof bits, bits);
      } else {
        job.scales_to[r][group] = static_cast<std::byte>(bits);
      }
      scales[r - first] = decode_scale(scale_type, bits);
    }
    for (int r = first; r < first + count; ++r) {
      if (job.to[r] == nullptr) continue;
      store_group<kType>(job.x.row<float>(r) + group * width, width, scales[r - first],
                         job.to[r] + bytes_of_values(kType, group * width));
    }
  }
  for (int r = first; job.body_width < job.width && r < first + count; ++r) {
    if (job.to[r] != nullptr) store_bf16_tail(job, r);
  }
}

inline StoreRows pick_quantise_groups(DType to) {
  if (to == kE2M1) return quantise_groups<kE2M1>;
  return to == DType::int8 ? quantise_groups<DType::int8> : quantise_groups<DType::fp8_e4m3fn>;
}

LATENTOPS_ISA_END
