// Where the rows of a cache, or of any tensor, lie, and how they are encoded. Writers and readers
// on every back end share this. CacheLayout is plain data, so a device kernel can take it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/formats.h"
#include "latentops/anywhere.h"
#include "latentops/tensor.h"

namespace latentops {

// NZ cuts a row into chunks of this many bytes, and keeps chunk c of all a page's rows together.
inline constexpr int64_t kNzChunkBytes = 32;

// Byte b of a row lies at row(slot, head) + offset_of(b). Slot i is row i % page_size of page
// i / page_size. Strides are in bytes.
struct CacheLayout {
  std::byte* data = nullptr;
  int64_t pages = 0;
  int64_t page_size = 0;
  int64_t page_stride = 0;
  int64_t row_stride = 0;
  int64_t head_stride = 0;
  int64_t chunk_stride = kNzChunkBytes;
  int64_t chunk_bytes = kNzChunkBytes;  // one element, if the last axis is strided

  // A [pages, P, N, D] tensor, as its strides say. A [P, N, D] one is a single page.
  static CacheLayout nd(const Tensor& cache);
  // The same with dense pages, each ordered [N, D / C, P, C].
  static CacheLayout nz(const Tensor& cache);
  // A [B, N, L, D] tensor, whose pages are its batches.
  static CacheLayout heads_first(const Tensor& cache);

  LATENTOPS_ANYWHERE int64_t capacity() const { return pages * page_size; }
  LATENTOPS_ANYWHERE bool rows_are_contiguous() const { return chunk_stride == chunk_bytes; }

  LATENTOPS_ANYWHERE int64_t offset_of(int64_t byte) const {
    return (byte >> log2_of(chunk_bytes)) * chunk_stride + (byte & (chunk_bytes - 1));
  }
  // The same, where the last axis is known not to be strided.
  LATENTOPS_ANYWHERE int64_t unstrided_offset_of(uint32_t byte) const {
    constexpr uint32_t kChunk = kNzChunkBytes;
    return byte / kChunk * chunk_stride + byte % kChunk;
  }

  // The same rows from a byte on, which starts a chunk unless they are contiguous.
  CacheLayout from_byte(int64_t byte) const {
    CacheLayout rest = *this;
    if (data != nullptr) rest.data += offset_of(byte);
    return rest;
  }

  LATENTOPS_ANYWHERE int64_t page_of(int64_t slot) const {
    const auto size = static_cast<uint64_t>(page_size);
    return (size & (size - 1)) == 0 ? slot >> log2_of(page_size) : slot / page_size;
  }

  LATENTOPS_ANYWHERE std::byte* row(int64_t page, int64_t row_of_page, int64_t head) const {
    return data + (page * page_stride + row_of_page * row_stride + head * head_stride);
  }

  LATENTOPS_ANYWHERE std::byte* row(int64_t slot, int64_t head) const {
    const int64_t page = page_of(slot);
    return row(page, slot - page * page_size, head);
  }

  bool operator==(const CacheLayout&) const = default;
};

// Scales that the cache holds itself: one for each `width` values, which store value / scale.
struct GroupScales {
  CacheLayout layout{};
  int64_t width = 0;  // a format's group, or a whole row; 0 if there are none
  float least = 0;    // fp8 scales are powers of two, and no smaller than this
  ScaleType type = ScaleType::fp32;

  LATENTOPS_ANYWHERE explicit operator bool() const { return width > 0; }
  bool are_bytes() const { return type != ScaleType::fp32; }
};

// Rows of one width and encoding: a cache's latents or rotary keys, or a call's queries, results or
// mask. Two sources may be columns of one buffer.
struct RowSource {
  CacheLayout layout{};
  DType type = DType::none;
  int64_t width = 0;
  // An 8-bit type stores value * scale + offset. Each has 1, width or heads * width values.
  const Tensor* scale = nullptr;
  const Tensor* offset = nullptr;  // null for none
  bool scale_divides = false;      // it stores value / scale instead
  GroupScales groups{};            // in place of a scale
  int64_t bf16_tail = 0;           // as in RowFormat

  // The rows of a plain tensor; see CacheLayout::nd.
  static RowSource of(const Tensor& tensor);

  // The values that are stored as `type`.
  constexpr int64_t body_width() const { return width - bf16_tail; }
  constexpr int64_t row_bytes() const {
    return bytes_of_values(type, body_width()) + bytes_of_values(DType::bf16, bf16_tail);
  }
  int64_t group_count() const { return groups ? width / groups.width : 0; }
  int64_t scale_bytes() const { return group_count() * size_of(groups.type); }
  int64_t stored_bytes() const { return row_bytes() + scale_bytes(); }
};

// Whether the same bytes mean the same values in two sources of one width, if their scales agree.
bool share_a_format(const RowSource& a, const RowSource& b);
// The same, and they do agree. It reads them, so they must be on the CPU.
bool encode_alike(const RowSource& a, const RowSource& b);

// A view with one more axis, of size 1, at `position`.
Tensor with_axis(const Tensor& tensor, int position);

}  // namespace latentops
