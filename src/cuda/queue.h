// What an operator's schema needs of CUDA. It compiles without the toolkit.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "core/arena.h"
#include "latentops/schema.h"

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
  Queue(std::string_view op, const Context& context);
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

template <class Args>
using Bytes = std::type_identity_t<size_t (*)(const Args&)>;

template <class Args>
typename Schema<Args>::Workspace workspace_of(Bytes<Args> bytes) {
  if (bytes == nullptr) return {};
  return [bytes](const Args& args, const Context&) { return bytes(args); };
}

// Calls body(queue).
template <class Body>
void on_queue(std::string_view op, const Context& context, Body body) {
  Queue queue(op, context);
  body(queue);
  queue.close();
}

// For CUDA kernels that take a Context, as a plug-in's do. Each then runs with the tensors' device
// as the current one, and gets a workspace if the caller has given none. `op` is a string literal.
inline void put_on_queues([[maybe_unused]] std::string_view op,
                          [[maybe_unused]] Declaration& declared) {
#ifdef LATENTOPS_HAS_CUDA
  for (Pass* pass : {&declared.forward, &declared.backward}) {
    for (Pass::Backend& backend : pass->backends) {
      if (backend.device != DeviceType::cuda || !backend.kernel.run) continue;
      backend.kernel.run = [op, kernel = backend.kernel](const void* args, Context context) {
        on_queue(op, context, [&](Queue& queue) {
          if (context.workspace.data() == nullptr && kernel.workspace_size) {
            const size_t bytes = kernel.workspace_size(args, context);
            context.workspace = {queue.workspace(bytes).take(0), bytes};
          }
          kernel.run(args, context);
        });
      };
    }
  }
#endif
}

// These give an operator its CUDA kernels. Call them only under LATENTOPS_HAS_CUDA.
template <class Args, class Run>
void add_kernel(Schema<Args>& schema, Run run, Bytes<Args> bytes = nullptr) {
  const auto queued = [run](const Args& args, const Context& context) {
    on_queue(Args::kName, context, [&](Queue& queue) { run(args, queue); });
  };
  schema.kernel(DeviceType::cuda, queued, workspace_of<Args>(bytes));
}

template <class Args, class Run>
void add_backward_kernel(Schema<Args>& schema, Run run, Bytes<Args> bytes = nullptr) {
  const auto queued = [run](const Args& args, const Args& grad, const Context& context) {
    on_queue(Args::kName, context, [&](Queue& queue) { run(args, grad, queue); });
  };
  schema.backward_kernel(DeviceType::cuda, queued, workspace_of<Args>(bytes));
}

}  // namespace latentops::cuda
