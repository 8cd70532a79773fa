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

struct Named {
  std::string_view name;
  const Tensor& tensor;
};

void check_token_count(std::string_view name, int64_t tokens);

// A cache has the activations' type and no scale, or an 8-bit type and a scale.
void check_encoding(Named cache, Named scale, Named offset, DType activations, int64_t heads);

// NZ reorders the bytes of a whole page, so it needs them all, in rows of whole chunks.
void check_nz(Named cache);

// `what` names the things counted, as in "slots".
void check_index_range(Named index, int64_t capacity, std::string_view what);

}  // namespace latentops
