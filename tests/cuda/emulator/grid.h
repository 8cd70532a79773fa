// Runs a CUDA grid on the calling thread, with a fibre for each of a block's threads.
//
// Blocks, warps and lanes take turns in a seeded random order, and a warp runs to its next barrier
// before another starts. So a missing barrier reads shared memory's poison, or data from too late.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <source_location>
#include <span>
#include <string_view>
#include <vector>

inline uint3 threadIdx, blockIdx;
inline dim3 blockDim, gridDim;

namespace emulator {

inline constexpr int kLanes = 32;
inline constexpr unsigned kAllLanes = ~0U;

using Site = std::source_location;

inline size_t volume(dim3 size) { return size_t{size.x} * size.y * size.z; }

// One at a time.
void run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& kernel);

// The rest is for a running thread.

// Ends the process, as a sanitizer would.
[[noreturn]] void fail(std::string_view problem, Site site = Site::current());

int lane();
std::span<std::byte> shared_memory();

// Every thread of the block must reach the same one.
void barrier(Site site);

// Every lane in `mask` must call it from the same site. Once all have, combine() runs once, with
// each one's `own`, and null for the other lanes.
using Owns = std::array<void*, kLanes>;
void meet(unsigned mask, void* own, void (*combine)(const Owns&), Site site = Site::current());

uint64_t shuffle(unsigned mask, uint64_t bits, int source, Site site);
unsigned ballot(unsigned mask, bool vote, Site site);

// The thread's asynchronous copies, in groups. The last group is still open.
struct Copy {
  void* to;
  const void* from;
};
std::deque<std::vector<Copy>>& pending_copies();

}  // namespace emulator
