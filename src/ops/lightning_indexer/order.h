#pragma once

#include <cstdint>

#include "latentops/anywhere.h"

namespace latentops::ops::lightning_indexer {

// Lower for a better score, and all ones for NaN. With no branch, so that a loop is vectorised.
LATENTOPS_ANYWHERE inline uint32_t order_of(float score) {
  const auto bits = bits_as<int32_t>(score + 0.0F);  // -0 becomes 0
  return (bits ^ (~(bits >> 31) & 0x7fffffff)) | -static_cast<int32_t>(score != score);
}

}  // namespace latentops::ops::lightning_indexer
