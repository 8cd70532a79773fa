#include "cuda/clock.h"

#include <algorithm>
#include <mutex>

#include "cuda/event.h"
#include "cuda/launch.h"

namespace latentops::cuda {

struct Interval {
  int device;
  Event start;
  Event end;
};

std::shared_ptr<const Interval> timed(const Context& context, const std::function<void()>& launch) {
  CurrentDevice current(context.device);
  std::shared_ptr<const Interval> interval;
  if (!is_capturing(context.stream)) {
    Event start(context.stream);
    launch();
    interval = std::make_shared<Interval>(
        Interval{context.device, std::move(start), Event(context.stream)});
  } else {
    launch();
  }
  current.restore();
  return interval;
}

std::function<bool()> mark_stream(int device, void* stream) {
  CurrentDevice current(device);
  std::function<bool()> has_passed;
  if (!is_capturing(stream))
    has_passed = [event = std::make_shared<Event>(stream)] { return event->has_passed(); };
  current.restore();
  return has_passed;
}

// Two events' distance is a float, so each interval is measured from the one before.
std::pair<double, double> Timeline::place(const Interval& interval) {
  Landmark& last = landmarks_[interval.device];
  if (last.event != nullptr) {
    last.seconds += last.event->seconds_until(interval.start);
  } else {
    CurrentDevice current(interval.device);
    check(cudaDeviceSynchronize(), "waiting for the device");
    const Event now(nullptr);
    const double ago = interval.start.seconds_until(now);
    last.seconds = host_seconds_() - ago;
    current.restore();
  }
  last.event = &interval.start;
  return {last.seconds, interval.start.seconds_until(interval.end)};
}

double bandwidth(int device) {
  constexpr size_t kHalf = 128 << 20;  // more than any chip's L2
  static std::mutex mutex;
  static auto& known = *new std::map<int, double>;
  const std::scoped_lock lock(mutex);
  if (const auto found = known.find(device); found != known.end()) return found->second;
  CurrentDevice current(device);
  void* memory = nullptr;
  double best = 0;
  if (cudaMalloc(&memory, 2 * kHalf) != cudaSuccess) {
    cudaGetLastError();  // A full GPU still gets its times.
    current.restore();
    return best;
  }
  const std::unique_ptr<void, cudaError_t (*)(void*)> owner(memory, cudaFree);
  for (int trial = 0; trial < 5; ++trial) {
    const Event start(nullptr);
    check(cudaMemcpyAsync(static_cast<std::byte*>(memory) + kHalf, memory, kHalf,
                          cudaMemcpyDeviceToDevice, nullptr),
          "a copy");
    best = std::max(best, 2 * kHalf / start.seconds_until(Event(nullptr)));
  }
  current.restore();
  return known[device] = best;
}

}  // namespace latentops::cuda
