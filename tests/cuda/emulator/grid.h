// Runs a CUDA grid on the calling thread, with a fibre for each of a block's threads.
//
// Blocks, warps and lanes take turns in a seeded random order, and a warp runs to its next barrier
// before another starts. So a missing barrier reads shared memory's poison, or data from too late.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstddef>
#include <deque>
#include <functional>
#include <source_location>
#include <span>
#include <string_view>
#include <vector>

inline thread_local uint3 threadIdx, blockIdx;
inline thread_local dim3 blockDim, gridDim;

namespace emulator {

inline constexpr int kLanes = 32;
inline constexpr unsigned kAllLanes = ~0U;

using Site = std::source_location;

// Returns the error that the runtime would give for those sizes, if any.
cudaError_t run_grid(const cudaLaunchConfig_t& config, size_t shared_limit,
                     const std::function<void()>& kernel);

// The rest is for a running thread.

// Ends the process, as a sanitizer would.
[[noreturn]] void fail(std::string_view problem, Site site = Site::current());

int lane();
std::span<std::byte> shared_memory();

// Every thread of the block must reach the same one.
void barrier(Site site);

// Every lane in `mask` must call it from the same site. `all` gets each lane's bytes.
void gather_bytes(unsigned mask, std::span<const std::byte> mine, std::byte* all, Site site);

template <class T>
std::array<T, kLanes> gather(unsigned mask, const T& mine, Site site = Site::current()) {
  std::array<T, kLanes> all{};
  gather_bytes(mask, std::as_bytes(std::span(&mine, 1)), reinterpret_cast<std::byte*>(all.data()),
               site);
  return all;
}

// The thread's asynchronous copies, in groups. The last group is still open.
struct Copy {
  void* to;
  const void* from;  // null for zeros
};
std::deque<std::vector<Copy>>& pending_copies();

}  // namespace emulator
