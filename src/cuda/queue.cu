#include "cuda/queue.h"

#include <limits>
#include <utility>

#include "cuda/launch.h"
#include "latentops/check.h"

namespace latentops::cuda {

CurrentDevice::CurrentDevice(int device) : device_(device) {
  check(cudaGetDevice(&before_), "finding the current device");
  if (device != before_) check(cudaSetDevice(device), "choosing the tensors' device");
}

CurrentDevice::~CurrentDevice() {
  if (device_ != before_) cudaSetDevice(before_);  // only while another error is on its way
}

void CurrentDevice::restore() {
  if (std::exchange(device_, before_) != before_)
    check(cudaSetDevice(before_), "restoring the device");
}

Queue::Queue(std::string_view op, const Context& context)
    : op_(op), context_(context), current_(context.device) {}

Queue::~Queue() {
  if (allocated_ != nullptr) cudaFreeAsync(allocated_, static_cast<cudaStream_t>(stream()));
}

Arena Queue::workspace(size_t bytes) {
  if (bytes == 0 || context_.workspace.data() != nullptr) return Arena(context_.workspace);
  check(cudaMallocAsync(&allocated_, bytes, static_cast<cudaStream_t>(stream())),
        "allocating a workspace");
  return Arena({static_cast<std::byte*>(allocated_), bytes});
}

void Queue::close() {
  if (void* const memory = std::exchange(allocated_, nullptr))
    check(cudaFreeAsync(memory, static_cast<cudaStream_t>(stream())), "freeing a workspace");
  current_.restore();
}

cudaLaunchConfig_t configuration(const Queue& queue, const Grid& grid) {
  constexpr int64_t kMostBlocks = std::numeric_limits<int32_t>::max();
  if (grid.blocks > kMostBlocks) {
    refuse(ErrorKind::value, "size", text("at most ", kMostBlocks, " blocks of CUDA threads"),
           text(grid.blocks));
  }
  cudaLaunchConfig_t config{};
  config.gridDim = static_cast<unsigned>(grid.blocks);
  config.blockDim = grid.threads;
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(queue.stream());
  return config;
}

}  // namespace latentops::cuda
