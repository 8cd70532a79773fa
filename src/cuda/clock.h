// Where a GPU's streams have got to, and when. It compiles without the toolkit.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <utility>

#include "latentops/runtime.h"

namespace latentops::cuda {

// Two events in a stream.
struct Interval;
class Event;

// Calls launch() between them. Null if the stream is being captured.
std::shared_ptr<const Interval> timed(const Context& context, const std::function<void()>& launch);

// A function that says, without waiting, whether the stream has done all that it has been given so
// far. Empty if the stream is being captured. With it a binding knows when to let go of memory.
LATENTOPS_API std::function<bool()> mark_stream(int device, void* stream);

// Puts intervals on the host's clock.
class Timeline {
 public:
  explicit Timeline(double (*host_seconds)()) : host_seconds_(host_seconds) {}

  // Waits for it, and gives its start and length in seconds. It must outlive this.
  std::pair<double, double> place(const Interval& interval);

 private:
  // A device's last event that was placed, and the host's time then.
  struct Landmark {
    const Event* event = nullptr;
    double seconds = 0;
  };

  double (*host_seconds_)();
  std::map<int, Landmark> landmarks_;
};

// Bytes read and written a second by a large copy. It is measured once.
double bandwidth(int device);

}  // namespace latentops::cuda
