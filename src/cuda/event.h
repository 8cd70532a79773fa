#pragma once

#include <memory>

#include "cuda/launch.h"

namespace latentops::cuda {

inline bool is_capturing(void* stream) {
  auto capture = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &capture),
        "looking for a capture");
  return capture != cudaStreamCaptureStatusNone;
}

// Returns call(), which a strict capture that is in progress on some stream would refuse.
template <class Call>
cudaError_t despite_captures(Call call) {
  auto mode = cudaStreamCaptureModeRelaxed;
  check(cudaThreadExchangeStreamCaptureMode(&mode), "relaxing a capture");
  const cudaError_t status = call();
  check(cudaThreadExchangeStreamCaptureMode(&mode), "resuming a capture");
  return status;
}

// Recorded as it is made, on the current device.
class Event {
 public:
  explicit Event(void* stream) {
    cudaEvent_t made = nullptr;
    check(cudaEventCreateWithFlags(&made, cudaEventDefault), "making an event");
    event_.reset(made);
    check(cudaEventRecord(made, static_cast<cudaStream_t>(stream)), "recording an event");
  }

  bool has_passed() const {
    const cudaError_t status = despite_captures([&] { return cudaEventQuery(event_.get()); });
    if (status == cudaErrorNotReady) {
      cudaGetLastError();  // It is no failure, and must not be reported as a later call's.
      return false;
    }
    check(status, "asking about an event");
    return true;
  }

  void wait() const { check(cudaEventSynchronize(event_.get()), "waiting for an event"); }

  double seconds_until(const Event& later) const {
    float milliseconds = 0;
    wait();
    later.wait();
    check(cudaEventElapsedTime(&milliseconds, event_.get(), later.event_.get()),
          "reading an event");
    return milliseconds / 1e3;
  }

 private:
  std::unique_ptr<CUevent_st, cudaError_t (*)(cudaEvent_t)> event_{nullptr, cudaEventDestroy};
};

}  // namespace latentops::cuda
