// Rows of any type, layout and alignment, an octet at a time.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "cuda/ptx.h"
#include "cuda/strided.h"
#include "latentops/check.h"
#include "latentops/simd/octet.cuh"
#include "rows/layout.h"

namespace latentops::cuda {

// Half a warp steps through a row.
inline constexpr int kRowStep = kOctet * HalfWarp::kSize;
__device__ inline int first_column() { return kOctet * HalfWarp::member(); }

// A column is a multiple of 8. Values past the row's end read as zeros, and are not written.
struct Rows {
  static constexpr int64_t kWidest = int64_t{1} << 28;  // so that a row's bytes fit in an int

  Rows() = default;
  // `address_bits` are those of any strides that the layout lacks.
  Rows(const CacheLayout& where, DType stored, int64_t values, uint64_t address_bits = 0)
      : layout(where),
        type(stored),
        width(static_cast<int>(values)),
        size(static_cast<int>(size_of(stored))),
        bytes(static_cast<int>(values * size)) {
    if (values > kWidest)
      refuse(ErrorKind::value, "size", text("rows of at most ", kWidest, " values on CUDA"),
             text(values));
    if (values == 0) layout = {.page_size = where.page_size};  // Its pointer may be null.
    address_bits |= reinterpret_cast<uintptr_t>(layout.data) | layout.page_stride |
                    layout.row_stride | layout.head_stride;
    if (layout.chunk_bytes == kNzChunkBytes) alignment = 1 << std::countr_zero(address_bits | 16);
    if (alignment >= std::min(16, kOctet * size)) aligned_width = width / kOctet * kOctet;
  }
  explicit Rows(const RowSource& part) : Rows(part.layout, part.type, part.width) {}

  // A layout whose rows have values this many bytes apart.
  static CacheLayout spaced(CacheLayout layout, DType type, int64_t width, int64_t value_stride) {
    if (width > 1 && value_stride != size_of(type)) {
      layout.chunk_stride = value_stride;
      layout.chunk_bytes = size_of(type);
    }
    return layout;
  }

  __device__ explicit operator bool() const { return type != DType::none; }

  template <int kSize>
  __device__ Packed load_bytes(const std::byte* row, int column) const {
    if (column < aligned_width)
      return load_aligned<kSize>(row + layout.unstrided_offset_of(column * kSize));
    Packed packed{};
#pragma unroll
    for (int w = 0; w < 2 * kSize; ++w) packed.words[w] = gather_word(row, column * kSize + 4 * w);
    return packed;
  }

  template <int kSize>
  __device__ void store_bytes(std::byte* row, int column, const Packed& packed) const {
    if (column < aligned_width)
      return store_aligned<kSize>(row + layout.unstrided_offset_of(column * kSize), packed);
#pragma unroll
    for (int w = 0; w < 2 * kSize; ++w) scatter_word(row, column * kSize + 4 * w, packed.words[w]);
  }

  // The slow way, for four bytes anywhere. Not inlined, as a kernel would hold hundreds of copies.
  [[gnu::noinline]] __device__ uint32_t gather_word(const std::byte* row, int first) const {
    uint32_t word = 0;
#pragma unroll 1
    for (int b = min(first + 4, bytes) - 1; b >= first; --b)
      word = word << 8 | static_cast<uint32_t>(row[layout.offset_of(b)]);
    return word;
  }

  [[gnu::noinline]] __device__ void scatter_word(std::byte* row, int first, uint32_t word) const {
#pragma unroll 1
    for (int b = first; b < min(first + 4, bytes); ++b, word >>= 8)
      row[layout.offset_of(b)] = static_cast<std::byte>(word);
  }

  template <Types kTypes = Types::floats>
  __device__ Octet load(const std::byte* row, int column) const {
    return visit<kTypes>(type, [&](auto value) {
      return unpack<decltype(value)>(load_bytes<sizeof value>(row, column));
    });
  }

  template <Types kTypes = Types::floats>
  __device__ void store(std::byte* row, int column, const Octet& octet) const {
    visit<kTypes>(type, [&](auto value) {
      store_bytes<sizeof value>(row, column, pack<decltype(value)>(octet));
    });
  }

  // One value of a float type, which is aligned to its size.
  __device__ float value(const std::byte* row, int column) const {
    return visit<Types::floats>(type, [&](auto kind) -> float {
      return *reinterpret_cast<const decltype(kind)*>(
          row + layout.offset_of(int64_t{sizeof kind} * column));
    });
  }

  __device__ void set_value(std::byte* row, int column, float number) const {
    visit<Types::floats>(type, [&](auto kind) {
      *reinterpret_cast<decltype(kind)*>(row + layout.offset_of(int64_t{sizeof kind} * column)) =
          static_cast<decltype(kind)>(number);
    });
  }

  // Half a warp copies a row's very bytes to one of the same type.
  __device__ void copy(const std::byte* row, const Rows& target, std::byte* to) const {
    const auto copy_as = [&](auto value) {
      for (int column = first_column(); column < width; column += kRowStep)
        target.store_bytes<sizeof value>(to, column, load_bytes<sizeof value>(row, column));
    };
    if (size == 1) return copy_as(uint8_t{});
    if (size == 2) return copy_as(uint16_t{});
    copy_as(uint32_t{});
  }

  // Half a warp asks for the first KiB of a row, so that later loads do not each wait for memory.
  __device__ void prefetch_row(const std::byte* row) const {
    const int byte = 64 * HalfWarp::member();
    if (byte < bytes && layout.rows_are_contiguous()) prefetch(row + byte);
  }

  __device__ void prefetch_octet(const std::byte* row, int column) const {
    if (column < aligned_width) prefetch(row + layout.unstrided_offset_of(column * size));
  }

  CacheLayout layout;
  DType type = DType::none;
  int width = 0;
  int size = 0;           // of a value
  int bytes = 0;          // of a row
  int alignment = 0;      // of every row, up to 16; 0 if the last axis is strided
  int aligned_width = 0;  // the columns that whole accesses can reach
};

// The rows of a tensor of any rank, broadcast to those of `shape`.
struct TensorRows : Rows {
  TensorRows() = default;
  TensorRows(const Tensor& tensor, const Dims& shape)
      : Rows(spaced({}, tensor.dtype, tensor.shape[-1], byte_stride(tensor, -1)), tensor.dtype,
             tensor.shape[-1], Strided::rows_of(tensor, shape).address_bits()),
        starts(Strided::rows_of(tensor, shape)) {}

  Strided starts;
};

}  // namespace latentops::cuda
