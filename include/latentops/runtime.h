// How calls run: threads, stream, workspace, instruction set.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "latentops/export.h"
#include "latentops/isa.h"

namespace latentops {

// Runs work(job, i) once for each i in [0, workers), on any threads, and returns when all are done.
using ParallelFor = void (*)(void* pool, int workers, void (*work)(void* job, int worker),
                             void* job);

inline constexpr int kMaxTiles = 4;

// Every call takes a Context, so its tag is in every call's symbol. The tag changes with the layout
// of any struct in these headers: a binary built for another layout then fails to load.
struct [[gnu::abi_tag("layout7")]] Context {
  // At least workspace_size() bytes on the tensors' device. Without it, the call allocates its own.
  std::span<std::byte> workspace{};
  // The most threads to use; 0 means num_threads().
  int threads = 0;
  // The caller's thread pool, in place of the library's.
  ParallelFor parallel_for = nullptr;
  void* pool = nullptr;
  // Runs the operator's plain scalar definition instead of its fast kernel.
  bool reference = false;
  // For CUDA tensors: a cudaStream_t of their device. Null is the legacy default stream.
  void* stream = nullptr;
  // The operator's tile sizes, in the order of its schema; 0 means the process's setting.
  std::array<int64_t, kMaxTiles> tiles{};

  // The rest is for kernels. What a caller puts there is ignored.
  // The number of the tensors' device.
  int device = 0;
  // The instruction set in use.
  Isa isa = Isa::portable;
  // Outputs of at least so many bytes should bypass the CPU's caches; see streaming().
  int64_t stream_from_bytes = INT64_MAX;
};

inline constexpr int kMaxThreads = 4096;

LATENTOPS_API std::string_view version();

// A CUDA kernel skips a bad index, and records it. This waits for each GPU that has been given
// indices, and throws an Error of kind index for the first that a GPU has recorded since it was
// last asked.
LATENTOPS_API void check_device_errors();

// Registers the operators of a plug-in, all or none, and returns their names. With `replace`, it
// takes over those of an earlier plug-in of its name, whose schemas must be the same. Throws Error,
// or std::system_error for a file that cannot be read.
LATENTOPS_API std::vector<std::string> load_plugin(const std::string& path, bool replace = false);

// The settings below hold for the whole process. Each starts from an environment variable.

// LATENTOPS_NUM_THREADS, or else the CPUs that this process may use.
LATENTOPS_API int num_threads();
LATENTOPS_API void set_num_threads(int threads);

// The instruction set in use: the best that the CPU has, up to the cap in LATENTOPS_ISA.
LATENTOPS_API std::string_view isa();
LATENTOPS_API void set_max_isa(std::string_view name);
// The instruction sets that this build can run on this CPU, the best last.
LATENTOPS_API std::vector<std::string_view> available_isas();

// When stores bypass the CPU's caches: "auto", "always" or "never" (LATENTOPS_STREAMING).
LATENTOPS_API std::string_view streaming();
LATENTOPS_API void set_streaming(std::string_view policy);

}  // namespace latentops
