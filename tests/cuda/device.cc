#include "device.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace latentops::test {

void must(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

DeviceMemory device_memory(size_t bytes) {
  void* memory = nullptr;
  must(cudaMalloc(&memory, bytes));
  return {static_cast<std::byte*>(memory), cudaFree};
}

bool has_gpu() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess && count > 0;
}

void run_on_gpu(const Operator& op, const void* args) {
  const DeviceCall call(op, args);
  call.launch();
  call.download();
  check_device_errors();
}

DeviceCall::DeviceCall(const Operator& op, const void* args, int device) : call_(op) {
  std::memcpy(const_cast<void*>(call_.args()), args, op.defaults.size());
  must(cudaSetDevice(device));
  find_regions();
  for (Region& region : regions_)
    region.memory = device_memory(region.host.end - region.host.begin / 256 * 256);
  for (const Argument& argument : op.arguments) {
    if (!argument.is_tensor()) continue;
    auto& view = call_.field<Tensor>(argument);
    const auto address = reinterpret_cast<uintptr_t>(view.data);
    const bool is_on_host = view.device.type == DeviceType::cpu;
    view.device = {DeviceType::cuda, device};
    for (const Region& region : regions_) {
      if (is_on_host && region.host.meets({address, address + 1}))
        view.data = region.on_device() + (address - region.host.begin);
    }
  }
  cudaStream_t made = nullptr;
  must(cudaStreamCreateWithFlags(&made, cudaStreamNonBlocking));
  stream_ = {made, cudaStreamDestroy};
  context.stream = made;
  if (const size_t bytes = op.workspace_size(call_.args(), context); bytes > 0) {
    workspace_ = device_memory(bytes);
    must(cudaMemset(workspace_.get(), 0xff, bytes));
    context.workspace = {workspace_.get(), bytes};
  }
  upload();
  must(cudaSetDevice(0));
}

void DeviceCall::find_regions() {
  std::vector<Region> all;
  for (const Argument& argument : call_.op().arguments) {
    if (!argument.is_tensor()) continue;
    const auto& view = call_.field<Tensor>(argument);
    if (view && view.elements() > 0 && view.device.type == DeviceType::cpu)
      all.push_back({extent_of(view).value_or(Extent{}), argument.is_written()});
  }
  std::ranges::sort(all, {}, [](const Region& region) { return region.host.begin; });
  for (const Region& region : all) {
    if (regions_.empty() || !regions_.back().host.meets(region.host)) regions_.push_back(region);
    regions_.back().host.end = std::max(regions_.back().host.end, region.host.end);
    regions_.back().is_written |= region.is_written;
  }
}

void DeviceCall::upload() const {
  for (const Region& region : regions_) {
    must(cudaMemcpy(region.on_device(), reinterpret_cast<void*>(region.host.begin),
                    region.host.end - region.host.begin, cudaMemcpyHostToDevice));
  }
  must(cudaDeviceSynchronize());
}

void DeviceCall::download() const {
  must(cudaStreamSynchronize(stream()));
  for (const Region& region : regions_) {
    if (!region.is_written) continue;
    must(cudaMemcpy(reinterpret_cast<void*>(region.host.begin), region.on_device(),
                    region.host.end - region.host.begin, cudaMemcpyDeviceToHost));
  }
}

}  // namespace latentops::test
