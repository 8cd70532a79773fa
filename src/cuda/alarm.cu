#include "cuda/alarm.h"

#include <mutex>
#include <set>
#include <string>

#include "cuda/event.h"
#include "cuda/launch.h"
#include "latentops/check.h"

namespace latentops::cuda {
namespace {

// Source of the module, so that a first call has nothing to allocate while a graph is being
// captured.
__device__ Fault device_fault;

// The current device's. It is not kept, as cudaDeviceReset moves it.
Fault* find_fault() {
  void* address = nullptr;
  // This may load the module.
  check(despite_captures([&] { return cudaGetSymbolAddress(&address, device_fault); }),
        "loading the kernels");
  return static_cast<Fault*>(address);
}

// The devices that have been given indices.
struct Devices {
  std::mutex mutex;
  std::set<int> numbers;
};

Devices& devices() {
  static Devices& instance = *new Devices;
  return instance;
}

Fault take(int device) {
  CurrentDevice current(device);
  Fault* const address = find_fault();
  Fault fault{};
  const auto read = [&] {
    check(cudaDeviceSynchronize(), "waiting for the device");
    check(cudaMemcpy(&fault, address, sizeof fault, cudaMemcpyDeviceToHost),
          "reading the error flag");
  };
  read();
  if (fault.is_raised != 0) {
    read();  // Another thread's kernel may have been halfway through writing it.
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
    : fault_(find_fault()), op_(queue.op()), argument_(argument) {
  const std::scoped_lock lock(devices().mutex);
  devices().numbers.insert(queue.device());
}

}  // namespace latentops::cuda

void latentops::check_device_errors() {
  // Held throughout, so that one fault is reported once.
  static std::mutex one_at_a_time;
  const std::scoped_lock turn(one_at_a_time);
  std::unique_lock lock(cuda::devices().mutex);
  const std::set<int> numbers = cuda::devices().numbers;
  lock.unlock();
  for (const int device : numbers) {
    if (const cuda::Fault fault = cuda::take(device); fault.is_raised != 0)
      cuda::report(fault, device);
  }
}
