// Writes a prompt into a cache on the GPU, a chunk at a time. One stream uploads a chunk while
// another writes the one before.
#include <cuda_runtime_api.h>
#include <latentops/ops.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <memory>
#include <stdexcept>
#include <vector>

namespace lo = latentops;

namespace {

constexpr int64_t kChunks = 6;
constexpr int64_t kChunkTokens = 256;
constexpr int64_t kTokens = kChunks * kChunkTokens;
constexpr int64_t kPageSize = 64;
constexpr int64_t kLatent = 512;
constexpr int64_t kRow = kLatent + 64;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

// Device memory, and its view.
struct Buffer {
  Buffer(lo::DType type, const lo::Dims& shape, const void* contents = nullptr)
      : view(nullptr, type, shape), bytes(view.elements() * lo::size_of(type)) {
    view.device = {lo::DeviceType::cuda, 0};
    check(cudaMalloc(&view.data, bytes));
    owner = {view.data, cudaFree};
    if (contents != nullptr) check(cudaMemcpy(view.data, contents, bytes, cudaMemcpyHostToDevice));
  }

  lo::Tensor view;
  size_t bytes;
  std::shared_ptr<void> owner;
};

std::shared_ptr<CUstream_st> new_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return {stream, cudaStreamDestroy};
}

std::shared_ptr<CUevent_st> new_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  return {event, cudaEventDestroy};
}

// Two of these take turns.
struct Stage {
  Buffer kv{lo::DType::fp32, {kChunkTokens, kRow}};
  std::shared_ptr<CUevent_st> uploaded = new_event();
  std::shared_ptr<CUevent_st> written = new_event();
};

void write_prompt(const float* prompt, const lo::Tensor& rows) {
  std::vector<int64_t> numbers(kTokens);
  for (int64_t token = 0; token < kTokens; ++token) numbers[token] = token;
  const Buffer slots(lo::DType::int64, {kTokens}, numbers.data());
  const Buffer gamma(lo::DType::fp32, {kLatent}, std::vector<float>(kLatent, 2).data());
  check(cudaDeviceSynchronize());  // Our streams do not wait for those copies.

  const auto uploads = new_stream();
  const auto writes = new_stream();
  const std::array<Stage, 2> stages;
  for (int64_t chunk = 0; chunk < kChunks; ++chunk) {
    const Stage& stage = stages.at(chunk % 2);
    const int64_t first = chunk * kChunkTokens;
    check(cudaStreamWaitEvent(uploads.get(), stage.written.get()));
    check(cudaMemcpyAsync(stage.kv.view.data, prompt + first * kRow, stage.kv.bytes,
                          cudaMemcpyHostToDevice, uploads.get()));
    check(cudaEventRecord(stage.uploaded.get(), uploads.get()));

    check(cudaStreamWaitEvent(writes.get(), stage.uploaded.get()));
    lo::cache_write({.cache = {.latent = rows},
                     .kv = stage.kv.view,
                     .gamma = gamma.view,
                     .slots = slots.view.slice(0, first, first + kChunkTokens)},
                    {.stream = writes.get()});
    check(cudaEventRecord(stage.written.get(), writes.get()));
  }
  lo::check_device_errors();  // It waits for the device.
}

int64_t count_right_rows() {
  // Only pinned memory is uploaded while a kernel runs.
  void* pinned = nullptr;
  check(cudaMallocHost(&pinned, kTokens * kRow * sizeof(float)));
  const std::shared_ptr<float[]> prompt(static_cast<float*>(pinned), cudaFreeHost);
  for (int64_t token = 0; token < kTokens; ++token)
    std::fill_n(&prompt[token * kRow], kRow, static_cast<float>(token + 1));

  const Buffer cache(lo::DType::fp32, {kTokens / kPageSize, kPageSize, kRow});
  write_prompt(prompt.get(), cache.view);

  // A latent of equal values is normalised to gamma, and the key is stored as it is.
  std::vector<float> rows(kTokens * kRow);
  check(cudaMemcpy(rows.data(), cache.view.data, cache.bytes, cudaMemcpyDeviceToHost));
  int64_t right = 0;
  for (int64_t at = 0; at < kTokens * kRow; at += kRow)
    right += std::abs(rows[at] - 2) < 1e-4 && rows[at + kLatent] == prompt[at] ? 1 : 0;
  return right;
}

}  // namespace

int main() {
  try {
    const int64_t right = count_right_rows();
    std::printf("%ld of %ld rows are right\n", right, kTokens);
    return right == kTokens ? 0 : 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
