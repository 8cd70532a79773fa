// The two row kernels: one rotates, and one normalises, encodes and stores. Every operator here is
// a short loop over them.
//
// A job describes a batch of rows, and a call does one group of them. Callers take turns between
// jobs a group at a time, so that one kernel's stores drain while the next one computes.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "core/formats.h"
#include "cpu/dispatch.h"
#include "latentops/ops.h"
#include "latentops/simd/store_mode.h"

namespace latentops::cpu {

// A full group shares its loop, its weights and its square root. Fewer rows go one by one.
inline constexpr int kRowGroup = 4;
inline constexpr int kMaxBatch = 32;

// Evenly spaced rows of fp16, bf16 or fp32.
struct Rows {
  const std::byte* data = nullptr;
  int64_t stride = 0;  // in bytes
  // Bytes from a row to one that will be needed soon, which is prefetched.
  int64_t lookahead = 0;
  // How many rows may be read, if that is known. It may reach past the batch.
  int64_t count = 0;

  template <class T>
  const T* row(int r) const {
    return reinterpret_cast<const T*>(data + r * stride);
  }
};

// Rotates the first `width` values of each row into fp32.
struct RotateJob {
  Rows x;
  Rows cos;
  Rows sin;
  int64_t width = 0;
  int64_t part = 0;  // each run of this many values is rotated as a row of its own
  float* out = nullptr;
  int64_t out_pitch = 0;
};

// Rows are stored in order. With no norm and no change of type, the bits are copied.
struct StoreJob {
  Rows x;
  int64_t width = 0;

  // For kernels that normalise. A row whose squares leave fp32's range is scaled into `spare`.
  const float* gamma = nullptr;
  double epsilon = 0;
  std::byte* spare = nullptr;

  // 8-bit types store value * scale + offset.
  const float* scale = nullptr;
  const float* offset = nullptr;

  StoreMode mode = StoreMode::cached;
  int64_t chunk_stride = kChunkBytes;
  std::array<std::byte*, kMaxBatch> to;  // null skips a row

  // Or they store value / scale, with a scale of their own for each group; see cpu/codec.h.
  int64_t group_width = 0;
  float least_scale = 0;
  ScaleType scale_type = ScaleType::fp32;
  int64_t body_width = 0;  // The values past these are stored as bf16, with no scale.
  std::array<std::byte*, kMaxBatch> scales_to;

  // The kernel's own: a group that it has measured ahead, and that group's factors.
  const void* measured_rows = nullptr;
  std::array<float, kRowGroup> factors{};

  void store_at(void* first, int64_t stride, int count) {
    for (int r = 0; r < count; ++r) to[r] = static_cast<std::byte*>(first) + r * stride;
  }
};

// Do rows [first, first + count) of a job, at most a group.
using RotateRows = void (*)(const RotateJob& job, int first, int count);
using StoreRows = void (*)(StoreJob& job, int first, int count);

template <class Body>
void for_each_group(int rows, Body body) {
  for (int first = 0; first < rows; first += kRowGroup)
    body(first, std::min(kRowGroup, rows - first));
}

struct StoreKind {
  DType from = DType::fp32;
  DType to = DType::fp32;
  bool normalises = false;
  bool is_plain = true;  // Its jobs have contiguous rows and StoreMode::cached.
};

// Picks the kernels for some types, once for each call.
struct RowKernels {
  RotateRows (*rotate)(DType x, DType cos, DType sin, RopeStyle style);
  StoreRows (*store)(const StoreKind& kind);
  // Makes this thread's streaming stores visible to other threads.
  void (*fence)();
};

inline Rows fp32_rows(const float* first, int64_t pitch) {
  return {.data = reinterpret_cast<const std::byte*>(first),
          .stride = pitch * int64_t{sizeof(float)}};
}

}  // namespace latentops::cpu
