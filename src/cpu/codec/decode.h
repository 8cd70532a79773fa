// The decode kernel: any stored type to fp32 or bf16.
#pragma once

#include <algorithm>

#include "cpu/codec.h"
#include "cpu/simd/simd.h"

LATENTOPS_ISA_BEGIN

LATENTOPS_INLINE Two load_two(const bool* row, int64_t at, Whole end) {
  const Two flags = load_two(reinterpret_cast<const int8_t*>(row), at, end);
  return {flags.a == 0 ? splat(-kInfinity) : Vec{}, flags.b == 0 ? splat(-kInfinity) : Vec{}};
}

template <class To>
LATENTOPS_INLINE void store_decoded(To* to, Two values) {
  if constexpr (std::is_same_v<To, Bf16>) {
    store(to, pack<Bf16>(values));
  } else {
    store(to, values.a);
    store(to + kLanes, values.b);
  }
}

template <class From, class To, Scaling kScaling>
struct Decode {
  static constexpr int64_t kStep = 2 * kLanes;
  static constexpr bool kIs256ths = std::is_same_v<From, Fp8E4M3> && kScaling == Scaling::groups;

  const float* factor;
  const float* offset;
  Vec scale;

  // Decodes from[0, kStep), which stand in column `at`.
  template <bool kFolded>
  LATENTOPS_INLINE void step(const void* from, int64_t at, To* to) const {
    if constexpr (std::is_same_v<From, Bf16> && std::is_same_v<To, Bf16>) {
      store(to + at, load_as<Packed>(from));
    } else {
      Two v = kFolded ? load_256ths(static_cast<const Fp8E4M3*>(from), 0)
                      : load_two(static_cast<const From*>(from), 0, Whole{});
      if constexpr (kScaling == Scaling::groups) v = {v.a * scale, v.b * scale};
      if constexpr (kScaling == Scaling::columns) {
        v = {(v.a - load(offset + at)) * load(factor + at),
             (v.b - load(offset + at + kLanes)) * load(factor + at + kLanes)};
      }
      store_decoded(to + at, v);
    }
  }

  template <bool kFolded = false>
  LATENTOPS_INLINE void span(const std::byte* row, int64_t at, int64_t end, To* to) const {
#pragma GCC unroll 2
    for (; at + kStep <= end; at += kStep) step<kFolded>(row + at * sizeof(From), at, to);
    if (at == end) return;
    const std::byte* const from = row + at * sizeof(From);
    const int64_t bytes = (end - at) * int64_t{sizeof(From)};
    const Packed rest[2] = {
        load_first(from, std::min(bytes, kVectorBytes)),
        bytes > kVectorBytes ? load_first(from + kVectorBytes, bytes - kVectorBytes) : Packed{}};
    step<kFolded>(rest, at, to);
  }

  static void rows(const DecodeJob& job) {
    const int64_t width = job.width;
    const int64_t group = job.group_width;
    const int64_t first_factor = kScaling == Scaling::columns ? job.first : 0;
    Decode decode{job.factor + first_factor, job.offset + first_factor, {}};
    const int64_t first_scale = kScaling == Scaling::groups ? job.first / group : 0;
    for (int r = 0; r < job.count; ++r) {
      auto* to = reinterpret_cast<To*>(job.to + r * job.to_stride);
      if (job.from[r] == nullptr) {
        std::memset(to, 0, round_up(width, kStep) * sizeof(To));
        continue;
      }
      const std::byte* const row = job.from[r] + job.first * sizeof(From);
      if constexpr (kScaling == Scaling::groups) {
        const std::byte* scales = job.scales[r] + first_scale * sizeof(float);
        for (int64_t at = 0; at < width; at += group, scales += sizeof(float)) {
          const auto scale = load_as<float>(scales);
          // One multiplication serves for both factors, unless their product overflows.
          if (kIs256ths && __builtin_fabsf(scale) < 0x1p120F) {
            decode.scale = splat(scale * 256);
            decode.span<kIs256ths>(row, at, at + group, to);
          } else {
            decode.scale = splat(scale);
            decode.span(row, at, at + group, to);
          }
        }
      } else {
        decode.span(row, 0, width, to);
      }
    }
  }
};

template <class To>
DecodeRows pick_decode_to(DType from, Scaling scaling) {
  if (from == DType::boolean) return Decode<bool, float, Scaling::none>::rows;
  return visit_stored(from, [&]<class From>(From) -> DecodeRows {
    if constexpr (sizeof(From) == 1) {
      if (scaling == Scaling::columns) return Decode<From, To, Scaling::columns>::rows;
      if (scaling == Scaling::groups) return Decode<From, To, Scaling::groups>::rows;
    }
    return Decode<From, To, Scaling::none>::rows;
  });
}

inline DecodeRows pick_decode(DType from, Scaling scaling, DType to) {
#if defined(LATENTOPS_BF16_PRODUCTS)
  if (to == DType::bf16) return pick_decode_to<Bf16>(from, scaling);
  return compiled<CodecKernels, kBaseIsa>().decode(from, scaling, to);
#else
  if (to != DType::fp32) no_kernel_for(name_of(to));
  return pick_decode_to<float>(from, scaling);
#endif
}

LATENTOPS_ISA_END
