#pragma once

namespace latentops::cpu {

// Whether to use stores that bypass the CPU's caches, given that the kernel thinks they would pay.
bool should_stream(bool would_pay);

}  // namespace latentops::cpu
