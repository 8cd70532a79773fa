// The encodings of a cache's rows, one line for each. Python reads this table too.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "latentops/ops.h"

namespace latentops {

// A row is its latents, then their scales if it has any, then its rotary part.
struct RowFormat {
  std::string_view name;
  DType latent;  // none if the tensors' own type says it
  DType rope;
  int64_t group_width = 0;  // latents that share a scale; 0 if the row holds no scales
  DType scale = DType::fp32;
  float least_scale = 0;  // fp8 scales are powers of two, and no smaller than this

  constexpr bool has_scales() const { return group_width > 0; }
  constexpr int64_t scales_offset(int64_t latents) const { return latents * size_of(latent); }
  constexpr int64_t rope_offset(int64_t latents) const {
    return scales_offset(latents) + (has_scales() ? latents / group_width * size_of(scale) : 0);
  }
  constexpr int64_t row_bytes(int64_t latents, int64_t rotary) const {
    return rope_offset(latents) + rotary * size_of(rope);
  }
  // The inverse of row_bytes().
  constexpr int64_t rope_width(int64_t latents, int64_t bytes) const {
    return (bytes - rope_offset(latents)) / size_of(rope);
  }
};

// The group that DeepSeek's formats have, and which the CUDA kernels are shaped for.
inline constexpr int kScaleGroup = 128;
// FlashMLA's 1e-4, rounded up to a power of two.
inline constexpr float kLeastFp8Scale = 0x1p-13F;

// In the order of CacheFormat.
inline constexpr std::array<RowFormat, 10> kRowFormats = {{
    {"automatic", DType::none, DType::none},
    {"fp32", DType::fp32, DType::fp32},
    {"fp16", DType::fp16, DType::fp16},
    {"bf16", DType::bf16, DType::bf16},
    {"fp8_e4m3fn", DType::fp8_e4m3fn, DType::fp8_e4m3fn},
    {"fp8_e5m2", DType::fp8_e5m2, DType::fp8_e5m2},
    {"int8", DType::int8, DType::int8},
    {"fp8_ds_mla", DType::fp8_e4m3fn, DType::bf16, kScaleGroup, DType::fp32, kLeastFp8Scale},
    {"int8_tiled", DType::int8, DType::bf16, kScaleGroup},
    {"fp8_ds_mla_fp16", DType::fp8_e4m3fn, DType::fp16, kScaleGroup, DType::fp32, kLeastFp8Scale},
}};

constexpr const RowFormat& row_format(CacheFormat format) {
  return kRowFormats.at(static_cast<size_t>(format));
}

}  // namespace latentops
