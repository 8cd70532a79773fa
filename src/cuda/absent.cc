// Stands in for alarm.cu and clock.cu in a build without CUDA, where no call reaches a GPU.
#include "cuda/clock.h"
#include "latentops/runtime.h"

#ifndef LATENTOPS_HAS_CUDA
namespace latentops {

void check_device_errors() {}

std::shared_ptr<const cuda::Interval> cuda::timed(const Context&, const std::function<void()>&) {
  return {};
}
std::function<bool()> cuda::mark_stream(int, void*) { return {}; }
std::pair<double, double> cuda::Timeline::place(const Interval&) { return {host_seconds_(), 0}; }
double cuda::bandwidth(int) { return 0; }

}  // namespace latentops
#endif
