#include "cuda/alarm.h"

#include <map>
#include <mutex>
#include <string>

#include "core/check.h"
#include "cuda/launch.h"

namespace latentops::cuda {
namespace {

// Part of the module, so that a first call has nothing to allocate while a graph is being captured.
__device__ Fault device_fault;

// The faults of the devices that calls have used.
class Faults {
 public:
  // It must be the current device.
  Fault* of(int device) {
    const std::scoped_lock lock(mutex_);
    if (const auto known = addresses_.find(device); known != addresses_.end()) return known->second;
    // This may load the module, which a strict capture need not allow.
    auto mode = cudaStreamCaptureModeRelaxed;
    void* address = nullptr;
    check(cudaThreadExchangeStreamCaptureMode(&mode), "relaxing a capture");
    const cudaError_t status = cudaGetSymbolAddress(&address, device_fault);
    check(cudaThreadExchangeStreamCaptureMode(&mode), "resuming a capture");
    check(status, "loading the kernels");
    return addresses_[device] = static_cast<Fault*>(address);
  }

  std::map<int, Fault*> all() {
    const std::scoped_lock lock(mutex_);
    return addresses_;
  }

 private:
  std::mutex mutex_;
  std::map<int, Fault*> addresses_;
};

Faults& faults() {
  static Faults& instance = *new Faults;
  return instance;
}

Fault take(int device, Fault* address) {
  CurrentDevice current(device);
  Fault fault{};
  check(cudaDeviceSynchronize(), "waiting for the device");
  check(cudaMemcpy(&fault, address, sizeof fault, cudaMemcpyDeviceToHost),
        "reading the error flag");
  if (fault.is_raised != 0) {
    check(cudaMemset(address, 0, sizeof fault), "clearing the error flag");
    check(cudaDeviceSynchronize(), "waiting for the device");
  }
  current.restore();
  return fault;
}

[[noreturn]] void report(const Fault& fault, int device) {
  const std::string expected =
      fault.rule == Rule::sum
          ? text("a sum of ", fault.limit)
          : text("values ", fault.rule == Rule::below ? "" : "from 0 and ", "below ", fault.limit);
  const std::string where = fault.rule == Rule::sum ? "" : text(" at position ", fault.position);
  refuse(ErrorKind::index, text("[", fault.op, "] ", fault.argument), expected,
         text(fault.value, where, " on cuda:", device));
}

}  // namespace

Alarm::Alarm(const Queue& queue, const char* argument)
    : fault_(faults().of(queue.device())), op_(queue.op()), argument_(argument) {}

}  // namespace latentops::cuda

void latentops::check_device_errors() {
  for (const auto& [device, address] : cuda::faults().all()) {
    if (const cuda::Fault fault = cuda::take(device, address); fault.is_raised != 0)
      cuda::report(fault, device);
  }
}
