// The decode kernel for DeepSeek V4's rows, whose groups are short and whose scales are one byte.
#pragma once

#include <algorithm>
#include <array>
#include <bit>

#include "core/scales.h"
#include "cpu/codec/decode.h"

LATENTOPS_ISA_BEGIN

constexpr std::array<float, 256> scale_of_each_byte(ScaleType type) {
  std::array<float, 256> scales{};
  for (uint32_t byte = 0; byte < scales.size(); ++byte) scales[byte] = decode_scale(type, byte);
  return scales;
}

inline constexpr auto kE8M0Scales = scale_of_each_byte(ScaleType::e8m0);
inline constexpr auto kE4M3Scales = scale_of_each_byte(ScaleType::e4m3);

// An e2m1 code's three low bits, placed at the meeting of an fp16's exponent and fraction, make
// 2^-14 of its value.
LATENTOPS_INLINE Two load_e2m1(const std::byte* row, int64_t at) {
  const auto bytes =
      Words(__builtin_convertvector(load(reinterpret_cast<const int8_t*>(row) + at / 2), Ints));
  const Words codes = (bytes & 0x0f) | (bytes & 0xf0) << 12;
  const Two small = from_fp16(Shorts((codes & 0x00070007) << 9 | (codes & 0x00080008) << 12));
  return {small.a * 0x1p14F, small.b * 0x1p14F};
}

template <bool kIsE2M1, class To>
void decode_byte_scaled(const DecodeJob& job) {
  constexpr int64_t kStep = 2 * kLanes;
  const auto& scale_of = kIsE2M1 ? kE4M3Scales : kE8M0Scales;
  const int shift = std::countr_zero(static_cast<uint64_t>(job.group_width));
  const int64_t first = job.first;
  const int64_t end = first + job.width;
  const int64_t body = job.body_width;
  for (int r = 0; r < job.count; ++r) {
    auto* to = reinterpret_cast<To*>(job.to + r * job.to_stride);
    const std::byte* const row = job.from[r];
    if (row == nullptr) {
      std::memset(to, 0, job.width * sizeof(To));
      continue;
    }
    const auto* const scales = reinterpret_cast<const uint8_t*>(job.scales[r]);
    int64_t at = first;
    for (; at < std::min(end, body); at += kStep, to += kStep) {
      const Two codes = kIsE2M1 ? load_e2m1(row, at)
                                : load_two(reinterpret_cast<const Fp8E4M3*>(row), at, Whole{});
      store_decoded(to, {codes.a * scale_of[scales[at >> shift]],
                         codes.b * scale_of[scales[(at + kLanes) >> shift]]});
    }
    for (; at < end; at += kStep, to += kStep)
      store_decoded(to, load_two(reinterpret_cast<const Bf16*>(row + body), at - body, Whole{}));
  }
}

inline DecodeRows pick_decode_byte_scaled(DType from, DType to) {
#if defined(LATENTOPS_BF16_PRODUCTS)
  if (to != DType::bf16) return compiled<CodecKernels, kBaseIsa>().decode_byte_scaled(from, to);
  using To = Bf16;
#else
  if (to != DType::fp32) no_kernel_for(name_of(to));
  using To = float;
#endif
  return from == kE2M1 ? decode_byte_scaled<true, To> : decode_byte_scaled<false, To>;
}

LATENTOPS_ISA_END
