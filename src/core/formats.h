// The encodings of a cache's rows, one line for each. Python reads this table too.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "latentops/ops.h"

namespace latentops {

// No DType is four bits wide. As the type of stored values, this one means two e2m1 to a byte, with
// the first in the low half.
inline constexpr DType kE2M1 = DType::uint8;

constexpr int64_t bytes_of_values(DType type, int64_t count) {
  return type == kE2M1 ? count / 2 : count * size_of(type);
}

// A group of values stores value / scale. core/scales.h says how each kind of scale is chosen.
enum class ScaleType : uint8_t {
  fp32,
  e8m0,  // a byte b for 2^(b - 127)
  e4m3,
};

constexpr int64_t size_of(ScaleType type) { return type == ScaleType::fp32 ? 4 : 1; }

// A row is its latents, then their scales if it has any, then its rotary part.
struct RowFormat {
  std::string_view name;
  DType latent;             // none if the tensors' own type says it
  DType rope;               // none too if the format has no rotary part
  int64_t group_width = 0;  // latents that share a scale; 0 if the row holds no scales
  ScaleType scale = ScaleType::fp32;
  float least_scale = 0;   // of fp8 values, whose scales are powers of two
  bool is_planar = false;  // A page has all its rows' latents, and then all their scales.
  int64_t bf16_tail = 0;   // The last latents are bf16. Their group's scale is padding.

  constexpr bool has_scales() const { return group_width > 0; }
  constexpr int64_t scales_offset(int64_t latents) const {
    return bytes_of_values(latent, latents - bf16_tail) + bytes_of_values(DType::bf16, bf16_tail);
  }
  constexpr int64_t scale_bytes(int64_t latents) const {
    return has_scales() ? latents / group_width * size_of(scale) : 0;
  }
  constexpr int64_t rope_offset(int64_t latents) const {
    return scales_offset(latents) + scale_bytes(latents);
  }
  // Of a row of so many bytes.
  constexpr int64_t rope_width(int64_t latents, int64_t bytes) const {
    return rope == DType::none ? 0 : (bytes - rope_offset(latents)) / size_of(rope);
  }
};

// The group that DeepSeek V3.2's format has, and which the CUDA kernels are shaped for.
inline constexpr int kScaleGroup = 128;
// FlashMLA's 1e-4, rounded up to a power of two.
inline constexpr float kLeastFp8Scale = 0x1p-13F;

// In the order of CacheFormat.
// clang-format off
inline constexpr std::array<RowFormat, 15> kRowFormats = {{
    {"automatic",       DType::none,       DType::none},
    {"fp32",            DType::fp32,       DType::fp32},
    {"fp16",            DType::fp16,       DType::fp16},
    {"bf16",            DType::bf16,       DType::bf16},
    {"fp8_e4m3fn",      DType::fp8_e4m3fn, DType::fp8_e4m3fn},
    {"fp8_e5m2",        DType::fp8_e5m2,   DType::fp8_e5m2},
    {"int8",            DType::int8,       DType::int8},
    {"fp8_ds_mla",      DType::fp8_e4m3fn, DType::bf16, kScaleGroup, ScaleType::fp32, kLeastFp8Scale},
    {"int8_tiled",      DType::int8,       DType::bf16, kScaleGroup},
    {"fp8_ds_mla_fp16", DType::fp8_e4m3fn, DType::fp16, kScaleGroup, ScaleType::fp32, kLeastFp8Scale},
    {"fp8_ds_v4",       DType::fp8_e4m3fn, DType::none, 64, ScaleType::e8m0, kLeastFp8Scale, true, 64},
    {"mxfp8",           DType::fp8_e4m3fn, DType::none, 32, ScaleType::e8m0, kLeastFp8Scale},
    {"mxfp8_planar",    DType::fp8_e4m3fn, DType::none, 32, ScaleType::e8m0, kLeastFp8Scale, true},
    {"nvfp4",           kE2M1,             DType::none, 16, ScaleType::e4m3},
    {"nvfp4_planar",    kE2M1,             DType::none, 16, ScaleType::e4m3, 0, true},
}};
// clang-format on

constexpr const RowFormat& row_format(CacheFormat format) {
  return kRowFormats.at(static_cast<size_t>(format));
}

}  // namespace latentops
