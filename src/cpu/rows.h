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

#include "core/arena.h"
#include "cpu/isa.h"
#include "cpu/simd/store_mode.h"
#include "latentops/ops.h"

namespace latentops::cpu {

// A full group shares its loop, its weights and its square root. Fewer rows go one by one.
inline constexpr int kGroup = 4;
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

  // Or they store value / scale, with a scale of their own for each tile; see cpu/codec.h.
  int64_t tile_width = 0;
  float least_scale = 0;
  std::array<std::byte*, kMaxBatch> scales_to;

  // The kernel's own: a group that it has measured ahead, and that group's factors.
  const void* measured_rows = nullptr;
  std::array<float, kGroup> factors{};

  void store_at(void* first, int64_t stride, int count) {
    for (int r = 0; r < count; ++r) to[r] = static_cast<std::byte*>(first) + r * stride;
  }
};

// Do rows [first, first + count) of a job, at most a group.
using RotateRows = void (*)(const RotateJob& job, int first, int count);
using StoreRows = void (*)(StoreJob& job, int first, int count);

template <class Body>
void for_each_group(int rows, Body body) {
  for (int first = 0; first < rows; first += kGroup) body(first, std::min(kGroup, rows - first));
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

template <Isa kIsa>
const RowKernels& row_kernels_for();

// Those of the active instruction set.
const RowKernels& row_kernels();

// Streams if that would pay and the addresses allow it. `address_bits` is the bitwise or of the
// first address and the strides; `alignment` is what the widest store needs.
StoreMode store_mode(bool would_pay, uint64_t address_bits, int64_t alignment = kLineBytes);

// The same for the rows of an operator's output.
StoreMode output_mode(const Tensor& out);

// How many rows to take at a time, so that a batch's buffers stay small.
inline int batch_size(int64_t rows, int64_t width) {
  constexpr int64_t kValues = int64_t{20} * 1024;
  const int64_t groups = std::clamp<int64_t>(kValues / (kGroup * width + 1), 1, kMaxBatch / kGroup);
  return static_cast<int>(std::min(rows, groups * kGroup));
}

// A tensor's values as an fp32 table of `length`, repeated if it has fewer.
void fill_table(const Tensor& tensor, int64_t length, float* table);

// One operand's rows. Those with a strided last axis are made dense, a batch at a time.
class RowReader {
 public:
  // Strides are in bytes.
  RowReader(DType type, int64_t width, int64_t row_stride, int64_t value_stride, int64_t rows,
            int batch, Arena& arena, bool picks = false)
      : type_(type),
        width_(width),
        row_stride_(row_stride),
        value_stride_(value_stride),
        lookahead_(rows > kPrefetchFromRows ? kLookaheadRows * row_stride : 0),
        dense_(is_dense() && !picks ? nullptr : arena.take(batch * width * size_of(type))) {}

  // The batch is `count` rows out of `available`.
  Rows read(const std::byte* first, int count, int64_t available) const {
    return is_dense() ? Rows{first, row_stride_, lookahead_, available} : gather(first, count);
  }

  // Rows by number, for a reader that was made to pick.
  Rows pick(const std::byte* table, int count, const int64_t* numbers) const {
    return gather(table, count, numbers);
  }

 private:
  // The input of a short call has usually just been computed, and is still in the CPU's caches.
  static constexpr int64_t kPrefetchFromRows = 256;
  static constexpr int64_t kLookaheadRows = 24;

  bool is_dense() const { return width_ <= 1 || value_stride_ == size_of(type_); }
  Rows gather(const std::byte* first, int count, const int64_t* numbers = nullptr) const;

  DType type_;
  int64_t width_;
  int64_t row_stride_;
  int64_t value_stride_;
  int64_t lookahead_;
  std::byte* dense_;
};

inline Rows fp32_rows(const float* first, int64_t pitch) {
  return {.data = reinterpret_cast<const std::byte*>(first),
          .stride = pitch * int64_t{sizeof(float)}};
}

}  // namespace latentops::cpu
