// The indexer's key cache: rows of a float type, or pages of fp8 values followed by their scales.
#pragma once

#include <array>

#include "rows/layout.h"

namespace latentops {

inline constexpr std::array kIndexKeyTypes = {DType::fp16, DType::bf16, DType::fp32, DType::uint8};

// `width` is that of the keys or queries that go with it.
void check_index_keys(const Tensor& key_cache, int64_t width);

RowSource index_keys(const Tensor& key_cache);

}  // namespace latentops
