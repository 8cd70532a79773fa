// What an operator's schema needs of CUDA. It compiles without the toolkit.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "core/arena.h"
#include "core/schema.h"

namespace latentops::cuda {

// Makes a device this thread's current one, for as long as it lives.
class CurrentDevice {
 public:
  explicit CurrentDevice(int device);
  CurrentDevice(const CurrentDevice&) = delete;
  CurrentDevice& operator=(const CurrentDevice&) = delete;
  ~CurrentDevice();

  // As the destructor, but it reports a failure.
  void restore();
  int index() const { return device_; }

 private:
  int device_;
  int before_ = 0;
};

// Where one call's launches go: the caller's stream, on the tensors' device.
class Queue {
 public:
  Queue(std::string_view op, Device device, const Context& context);
  ~Queue();

  // The caller's, or else memory that is allocated and freed in the stream's order. Once a call.
  Arena workspace(size_t bytes);
  // As the destructor, but it reports a failure.
  void close();

  const char* op() const { return op_.begin(); }  // a string literal
  void* stream() const { return context_.stream; }
  int device() const { return current_.index(); }

 private:
  std::string_view op_;
  const Context& context_;
  CurrentDevice current_;
  void* allocated_ = nullptr;
};

// Gives an operator kRun(args, queue) as its CUDA kernel, if this build has CUDA.
template <auto kRun, auto kWorkspace = nullptr, class Args>
void add_kernel([[maybe_unused]] Schema<Args>& schema) {
#ifdef LATENTOPS_HAS_CUDA
  const auto run = [](const void* args, const Context& context, Device device) {
    Queue queue(Args::kName, device, context);
    kRun(*static_cast<const Args*>(args), queue);
    queue.close();
  };
  const auto workspace = []([[maybe_unused]] const void* args, int /*threads*/) -> size_t {
    if constexpr (std::is_null_pointer_v<decltype(kWorkspace)>) {
      return 0;
    } else {
      return kWorkspace(*static_cast<const Args*>(args));
    }
  };
  schema.kernel(DeviceType::cuda, {run, workspace});
#endif
}

}  // namespace latentops::cuda
