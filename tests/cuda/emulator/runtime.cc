#include "runtime.h"

#include <sys/mman.h>

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "asan.h"
#include "grid.h"

using Work = std::function<void()>;

struct CUgraph_st {
  std::vector<Work> work;
};

struct CUstream_st {
  int device;
  std::deque<Work> waiting{};
  size_t done = 0;
  std::unique_ptr<CUgraph_st> capture{};

  size_t given() const { return done + waiting.size(); }
  void run_until(size_t count) {
    while (done < count) {
      const Work work = std::move(waiting.front());
      waiting.pop_front();
      ++done;
      work();
    }
  }
};

struct CUevent_st {
  cudaStream_t stream = nullptr;
  size_t count = 0;
  std::shared_ptr<double> milliseconds{};  // when the stream got there
};

namespace emulator {
namespace {

constexpr int kDevices = 2;
// Bytes of shared memory: what a kernel gets without asking, and what all chips from sm_80 on have.
constexpr int kUsualShared = 48 << 10;
constexpr int kMostShared = 99 << 10;
// From this size on, memory is mapped lazily and not watched.
constexpr size_t kHuge = size_t{1} << 30;

struct State {
  std::mutex mutex;
  std::map<void*, size_t> memory;
  std::list<CUstream_st> streams;
  std::map<std::pair<int, const void*>, int> shared_limits;
  std::map<std::pair<int, const void*>, void*> symbols;
  int captures = 0;
  int calls_until_failure = -1;
};

State& state() {
  static State& instance = *new State;
  return instance;
}

thread_local int current_device = 0;

template <class Body>
cudaError_t call(Body body) {
  const std::scoped_lock lock(state().mutex);
  int& countdown = state().calls_until_failure;
  const bool fails = countdown == 0;
  if (countdown >= 0) --countdown;
  if (fails) return cudaErrorUnknown;
  if constexpr (std::is_void_v<decltype(body())>) {
    return body(), cudaSuccess;
  } else {
    return body();
  }
}

// One that a capture forbids.
template <class Body>
cudaError_t blocking_call(Body body) {
  return call([&] {
    return state().captures > 0 ? cudaErrorStreamCaptureUnsupported : (body(), cudaSuccess);
  });
}

void* allocate(size_t bytes) {
  void* memory = nullptr;
  if (bytes >= kHuge) {
    memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  } else if (posix_memalign(&memory, 256, bytes) == 0) {
    std::memset(memory, 0xff, bytes);
    __asan_poison_memory_region(memory, bytes);
  }
  if (memory == nullptr || memory == MAP_FAILED) fail("out of memory");
  state().memory[memory] = bytes;
  return memory;
}

void release(void* memory) {
  const auto held = state().memory.extract(memory);
  if (held.empty()) fail("a free of what is not device memory");
  if (held.mapped() >= kHuge) {
    munmap(memory, held.mapped());
  } else {
    std::free(memory);
  }
}

Work on_device(Work work) {
  return [work = std::move(work)] {
    const auto mark = [](auto how) {
      for (const auto& [memory, bytes] : state().memory) how(memory, bytes < kHuge ? bytes : 0);
    };
    mark(__asan_unpoison_memory_region);
    work();
    mark(__asan_poison_memory_region);
  };
}

cudaError_t enqueue(cudaStream_t stream, const Work& work) {
  if (stream == nullptr || stream == cudaStreamLegacy) {
    return state().captures > 0 ? cudaErrorStreamCaptureImplicit : (work(), cudaSuccess);
  }
  for (CUstream_st& known : state().streams) {
    if (&known != stream || known.device != current_device) continue;
    known.capture ? known.capture->work.push_back(work) : known.waiting.push_back(work);
    return cudaSuccess;
  }
  return cudaErrorInvalidResourceHandle;
}

void finish_device() {
  for (CUstream_st& stream : state().streams)
    stream.run_until(stream.device == current_device ? stream.given() : 0);
}

}  // namespace

cudaError_t allow_shared(const void* kernel, int bytes) {
  return call([&] {
    if (bytes < 0 || bytes > kMostShared) return cudaErrorInvalidValue;
    state().shared_limits[{current_device, kernel}] = bytes;
    return cudaSuccess;
  });
}

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel,
                   const std::function<void()>& thread) {
  return call([&] {
    const dim3 grid = config.gridDim;
    const size_t threads = volume(config.blockDim);
    if (threads == 0 || threads > 1024 || config.blockDim.z > 64 || volume(grid) == 0 ||
        grid.x > 0x7fffffff || std::max(grid.y, grid.z) > 0xffff) {
      return cudaErrorInvalidConfiguration;
    }
    const size_t limit =
        state().shared_limits.try_emplace({current_device, kernel}, kUsualShared).first->second;
    if (config.dynamicSmemBytes > limit) return cudaErrorInvalidValue;
    return enqueue(config.stream, on_device([=] { run_grid(config, thread); }));
  });
}

cudaError_t find_symbol(void** address, const void* symbol, size_t bytes) {
  return call([&] {
    void*& copy = state().symbols[{current_device, symbol}];
    if (copy == nullptr) {
      copy = allocate(bytes);
      on_device([&] { std::memcpy(copy, symbol, bytes); })();
    }
    *address = copy;
  });
}

bool fail_call_after(int count) { return std::exchange(state().calls_until_failure, count) >= 0; }

}  // namespace emulator

using namespace emulator;

// NOLINTBEGIN(readability-identifier-naming): the names are CUDA's.

cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorInvalidResourceHandle ? "invalid resource handle"
         : error == cudaErrorInvalidDevice       ? "invalid device ordinal"
                                                 : "an error";
}

cudaError_t cudaGetDeviceCount(int* count) {
  return call([&] { *count = kDevices; });
}
cudaError_t cudaGetDevice(int* device) {
  return call([&] { *device = current_device; });
}
cudaError_t cudaSetDevice(int device) {
  return call([&] {
    return device < 0 || device >= kDevices ? cudaErrorInvalidDevice
                                            : (current_device = device, cudaSuccess);
  });
}
cudaError_t cudaDeviceSynchronize() { return blocking_call(finish_device); }

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  return blocking_call([&] { *memory = allocate(bytes); });
}
cudaError_t cudaFree(void* memory) {
  return blocking_call([&] { finish_device(), release(memory); });
}
cudaError_t cudaMallocAsync(void** memory, size_t bytes, cudaStream_t stream) {
  return call([&] {
    return enqueue(stream, [] {}) == cudaSuccess ? (*memory = allocate(bytes), cudaSuccess)
                                                 : cudaErrorInvalidResourceHandle;
  });
}
// It lives until the stream gets here, or for as long as a graph that has captured this.
cudaError_t cudaFreeAsync(void* memory, cudaStream_t stream) {
  return call([&] { return enqueue(stream, [held = std::shared_ptr<void>(memory, release)] {}); });
}
cudaError_t cudaMallocHost(void** memory, size_t bytes) {
  return blocking_call([&] { *memory = std::malloc(bytes); });
}
cudaError_t cudaFreeHost(void* memory) {
  return blocking_call([&] { std::free(memory); });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  return call([&] { return enqueue(stream, on_device([=] { std::memcpy(to, from, bytes); })); });
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  return cudaMemcpyAsync(to, from, bytes, kind, nullptr);
}
cudaError_t cudaMemset(void* to, int value, size_t bytes) {
  return blocking_call(on_device([=] { std::memset(to, value, bytes); }));
}

// None waits for the default stream, whatever the flags.
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  return call([&] { *stream = &state().streams.emplace_back(current_device); });
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return blocking_call([&] { stream->run_until(stream->given()); });
}
// It stays listed, as an event may still name it.
cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return call([&] { stream->run_until(stream->given()), stream->device = -1; });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return call([&] { *event = new CUevent_st; });
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return call([&] { delete event; });
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return call([&] {
    const auto time = std::make_shared<double>(-1);
    const cudaError_t status = enqueue(stream, [time] {
      const auto now = std::chrono::steady_clock::now().time_since_epoch();
      *time = std::chrono::duration<double, std::milli>(now).count();
    });
    *event = {stream, stream == nullptr ? 0 : stream->given(), time};
    return status;
  });
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
  return call([&] { return *event->milliseconds < 0 ? cudaErrorNotReady : cudaSuccess; });
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return blocking_call([&] {
    if (event->stream != nullptr) event->stream->run_until(event->count);
  });
}
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return call([&] {
    *milliseconds = static_cast<float>(*end->milliseconds - *start->milliseconds);
    return *start->milliseconds < 0 || *end->milliseconds < 0 ? cudaErrorNotReady : cudaSuccess;
  });
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  return call([&] {
    return enqueue(stream, [mark = *event] {
      if (mark.stream != nullptr) mark.stream->run_until(mark.count);
    });
  });
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* /*mode*/) {
  return call([] {});
}
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  return call([&] { stream->capture = std::make_unique<CUgraph_st>(), ++state().captures; });
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return call([&] {
    *status = stream != nullptr && stream->capture ? cudaStreamCaptureStatusActive
                                                   : cudaStreamCaptureStatusNone;
  });
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return call([&] { *graph = stream->capture.release(), --state().captures; });
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return call([&] { delete graph; });
}
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* runnable, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  return call([&] { *runnable = reinterpret_cast<cudaGraphExec_t>(new CUgraph_st(*graph)); });
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t runnable) {
  return cudaGraphDestroy(reinterpret_cast<cudaGraph_t>(runnable));
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream) {
  return call([&] {
    return enqueue(stream, [graph = *reinterpret_cast<cudaGraph_t>(runnable)] {
      for (const Work& work : graph.work) work();
    });
  });
}

// NOLINTEND(readability-identifier-naming)
