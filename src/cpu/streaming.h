#pragma once

#include <cstdint>

namespace latentops::cpu {

// An output is usually read next, so it bypasses the CPU's caches only if it cannot fit in them.
inline constexpr int64_t kStreamOutputFrom = int64_t{32} << 20;

// Whether to use stores that bypass the CPU's caches, given that the kernel thinks they would pay.
bool should_stream(bool would_pay);
// The size from which an output should, in bytes.
int64_t stream_outputs_from();

}  // namespace latentops::cpu
