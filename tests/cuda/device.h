// Calls on a real or an emulated GPU, with the tests' host arrays.
#pragma once

#include <cuda_runtime.h>

#include <memory>
#include <vector>

#include "core/overlap.h"
#include "support.h"

namespace latentops::test {

// Throws unless it is cudaSuccess.
void must(cudaError_t status);

using DeviceMemory = std::shared_ptr<std::byte>;
DeviceMemory device_memory(size_t bytes);

// A call whose tensors are copies on a device, with the same strides, overlaps and alignment. It
// has a stream of its own, and just the workspace that it asks for, full of NaN.
class DeviceCall {
 public:
  DeviceCall(const Operator& op, const void* args, int device = 0);
  template <class Args>
  explicit DeviceCall(const Args& args, int device = 0)
      : DeviceCall(find_operator(Args::kName), &args, device) {}

  // Copies the host's tensors again.
  void upload() const;
  void launch() const { call_.op().run(call_.args(), context); }
  // Waits for the stream, and copies back the tensors that the operator writes.
  void download() const;

  cudaStream_t stream() const { return stream_.get(); }
  Tensor& tensor(std::string_view name) { return call_.field<Tensor>(call_.op().argument(name)); }

  Context context;

 private:
  struct Region {
    Extent host;
    bool is_written;
    DeviceMemory memory{};

    std::byte* on_device() const { return memory.get() + host.begin % 256; }
  };

  void find_regions();

  Call call_;
  std::vector<Region> regions_;
  DeviceMemory workspace_;
  std::shared_ptr<CUstream_st> stream_;
};

}  // namespace latentops::test
