// Where the rows of a cache lie, and how they are encoded. Writers and readers on every back end
// share this. CacheLayout is plain data with constexpr arithmetic, so a device kernel can take it.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "latentops/tensor.h"

namespace latentops {

// NZ cuts a row into chunks of this many bytes, and keeps chunk c of all a page's rows together.
inline constexpr int64_t kNzChunkBytes = 32;

// Byte b of a row lies at row(slot, head) + b / 32 * chunk_stride + b % 32. Slot i is row
// i % page_size of page i / page_size. Strides are in bytes.
struct CacheLayout {
  std::byte* data = nullptr;
  int64_t pages = 0;
  int64_t page_size = 0;
  int64_t page_stride = 0;
  int64_t row_stride = 0;
  int64_t head_stride = 0;
  int64_t chunk_stride = kNzChunkBytes;

  // A [pages, P, N, D] tensor, as its strides say.
  static CacheLayout nd(const Tensor& cache);
  // The same with dense pages, each ordered [N, D / C, P, C].
  static CacheLayout nz(const Tensor& cache);
  // A [B, N, L, D] tensor, whose pages are its batches.
  static CacheLayout heads_first(const Tensor& cache);

  constexpr int64_t capacity() const { return pages * page_size; }
  constexpr bool rows_are_contiguous() const { return chunk_stride == kNzChunkBytes; }

  constexpr std::byte* row(int64_t slot, int64_t head) const {
    const auto size = static_cast<uint64_t>(page_size);
    const int64_t page =
        (size & (size - 1)) == 0 ? slot >> std::countr_zero(size) : slot / page_size;
    return data + page * page_stride + (slot - page * page_size) * row_stride + head * head_stride;
  }
};

// One part of a cache, such as the latents or the rotary keys. Two parts may share a buffer.
struct CachePart {
  CacheLayout layout;
  DType type = DType::none;
  int64_t width = 0;
  // An 8-bit type stores value * scale + offset. Each has 1, width or heads * width values.
  const Tensor* scale = nullptr;
  const Tensor* offset = nullptr;  // null for none

  constexpr int64_t row_bytes() const { return width * size_of(type); }
};

}  // namespace latentops
