// The argument checks that cache operators share.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "latentops/tensor.h"

namespace latentops {

inline constexpr std::array kCacheTypes = {DType::fp16, DType::bf16,       DType::fp32,
                                           DType::int8, DType::fp8_e4m3fn, DType::fp8_e5m2};

// Bounds the time to check an index, and the workspace, even for broadcast inputs.
inline constexpr int64_t kMaxTokens = int64_t{1} << 28;

// Bounds the workspace of the decoders, whose buffers are as wide as the rows.
inline constexpr int64_t kMaxWidth = int64_t{1} << 16;

struct Named {
  std::string_view name;
  const Tensor& tensor;
};

void check_token_count(std::string_view name, int64_t tokens);
void check_width(std::string_view name, int64_t width, int64_t least = 1);

// A cache has the activations' type and no scale, or an 8-bit type and a scale.
void check_encoding(Named cache, Named scale, Named offset, DType activations, int64_t heads);

// The part of that check which concerns the scale and offset.
void check_scales(std::string_view cache, DType type, int64_t width, Named scale, Named offset,
                  int64_t heads);

// `why` names the format that reorders the bytes of a whole page, and so needs them all.
void check_dense_pages(Named cache, std::string_view why);
// NZ needs that, and rows of whole chunks.
void check_nz(Named cache);

// `what` names the things counted, as in "slots".
void check_index_range(Named index, int64_t capacity, std::string_view what);

}  // namespace latentops
