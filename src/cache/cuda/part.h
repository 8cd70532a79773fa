// A CachePart as a kernel sees it: rows, and the scales that turn stored values into real ones.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cache/cuda/rows.h"

namespace latentops::cuda {

// Scales or offsets: 1, width or heads * width values in fp32, of any rank and strides.
class Table {
 public:
  Table() = default;
  Table(const Tensor* tensor, int64_t width) {
    if (tensor == nullptr || width == 0) return;
    elements_ = Strided::elements_of(*tensor);
    width_ = tensor->elements() == 1 ? 0 : static_cast<int>(width);
    head_pitch_ = tensor->elements() > width ? width_ : 0;
    is_aligned_ = is_dense(*tensor) && reinterpret_cast<uintptr_t>(tensor->data) % 16 == 0 &&
                  width % kOctet == 0;
  }

  __device__ explicit operator bool() const { return static_cast<bool>(elements_); }

  // Past the row's end it repeats the last value.
  __device__ Octet at(int64_t head, int column) const {
    const int64_t first = head * head_pitch_;
    if (width_ == 0) return Octet::all(*reinterpret_cast<const float*>(elements_.at(0)));
    return is_aligned_ ? load_floats(elements_.at(first + column)) : gather(first, column);
  }

 private:
  [[gnu::noinline]] __device__ Octet gather(int64_t first, int column) const {
    return Octet::one_by_one([&](int i) {
      return *reinterpret_cast<const float*>(elements_.at(first + min(column + i, width_ - 1)));
    });
  }

  Strided elements_;
  int width_ = 0;  // 0 if one value serves all
  int head_pitch_ = 0;
  bool is_aligned_ = false;
};

class Part : public Rows {
 public:
  // Where a row lies.
  struct Place {
    std::byte* values;
    std::byte* tile_scales;
    int64_t head;
  };

  Part() = default;
  explicit Part(const CachePart& part)
      : Rows(part),
        tile_scales_(part.tiles.layout, DType::fp32, part.tile_count()),
        tile_width_(static_cast<int>(part.tiles.width)),
        least_scale_(part.tiles.least),
        scale_divides_(part.scale_divides),
        scale_(part.scale, part.width),
        offset_(part.offset, part.width) {}

  __device__ Place place(int64_t slot, int64_t head = 0) const {
    return {layout.row(slot, head), has_tiles() ? tile_scales_.layout.row(slot, 0) : nullptr, head};
  }

  __device__ bool has_tiles() const { return tile_width_ > 0; }

  __device__ float tile_scale_at(const Place& at, int column) const {
    const int tile = tile_of(column);
    if (tile_scales_.alignment >= 4) return reinterpret_cast<const float*>(at.tile_scales)[tile];
    return tile_scales_.load(at.tile_scales, tile / kOctet * kOctet).pick(tile % kOctet);
  }

  // The real values, from those stored at that place.
  __device__ Octet decoded(Octet stored, const Place& at, int column) const {
    if (has_tiles()) {
      stored = stored * tile_scale_at(at, column);
    } else if (scale_) {
      const Octet scale = scale_.at(at.head, column);
      const Octet offset = offset_ ? offset_.at(at.head, column) : Octet{};
      stored = scale_divides_
                   ? stored * scale
                   : Octet::of([&](int i) { return __fdividef(stored[i] - offset[i], scale[i]); });
    }
    if (column + kOctet <= width) return stored;
    return Octet::of([&](int i) { return column + i < width ? stored[i] : 0; });
  }

  __device__ Octet read(const Place& at, int column) const {
    return decoded(load<Types::stored>(at.values, column), at, column);
  }

  // For a part without tiles.
  __device__ void write(const Place& at, int column, Octet values) const {
    if (scale_) {
      const Octet scale = scale_.at(at.head, column);
      // Adding -0 keeps the sign of a zero.
      const Octet offset = offset_ ? offset_.at(at.head, column) : Octet::all(-0.0F);
      const Octet factor = scale_divides_ ? Octet::all(1 / scale[0]) : scale;
      values = Octet::of([&](int i) { return fmaf(values[i], factor[i], offset[i]); });
    }
    store<Types::stored>(at.values, column, values);
  }

  // A warp writes the row whose octets are octet_at(column).
  template <class OctetAt>
  __device__ void write_row(const Place& at, OctetAt octet_at) const {
    constexpr int kStep = kOctet * kLanes;
    // A tile that is a whole row takes a pass of its own to measure.
    const bool is_one_tile = has_tiles() && tile_width_ != kTileWidth;
    uint32_t largest = 0;
    for (int column = kOctet * lane(); is_one_tile && column < width; column += kStep)
      largest = max(largest, largest_bits(octet_at(column)));
    if (is_one_tile) largest = max_of_lanes(largest);

#pragma unroll 1
    for (int first = 0; first < width; first += kStep) {
      const int column = first + kOctet * lane();
      Octet values = column < width ? octet_at(column) : Octet{};
      if (has_tiles()) {
        if (!is_one_tile) largest = max_of_lanes<kTileWidth / kOctet>(largest_bits(values));
        const float scale = tile_scale(type, bits_as<float>(largest), least_scale_);
        if (column < width && column == tile_of(column) * kTileWidth)
          set_tile_scale(at, tile_of(column), scale);
        const float boost = scale < 0x1p-64F ? 0x1p64F : 1;  // or its reciprocal might overflow
        values = values * boost * (1 / (scale * boost));
      }
      if (column < width) write(at, column, values);
    }
  }

  // A warp copies a row's very bytes to a part that encodes alike.
  __device__ void copy_stored(const Place& at, const Part& target, const Place& to) const {
    copy(at.values, target, to.values);
    for (int tile = lane(); tile < tile_scales_.width; tile += kLanes)
      target.set_tile_scale(to, tile, tile_scale_at(at, tile * kTileWidth));
  }

  // A warp compares the scales of two parts that share a format.
  __device__ bool has_the_scales_of(const Part& other) const {
    if (!scale_) return true;
    bool differs = false;
    const auto compare = [&](const Table& a, const Table& b, int column) {
      const Octet first = a ? a.at(0, column) : Octet{};
      const Octet second = b ? b.at(0, column) : Octet{};
#pragma unroll
      for (int i = 0; i < kOctet; ++i) differs |= first[i] != second[i];
    };
    for (int column = kOctet * lane(); column < width; column += kOctet * kLanes) {
      compare(scale_, other.scale_, column);
      compare(offset_, other.offset_, column);
    }
    return __ballot_sync(kAllLanes, differs) == 0;
  }

 private:
  __device__ int tile_of(int column) const {
    return tile_width_ == kTileWidth ? column / kTileWidth : 0;
  }

  // As integers, magnitudes keep their order, and NaN is the largest.
  __device__ static uint32_t largest_bits(const Octet& values) {
    uint32_t largest = 0;
#pragma unroll
    for (const float value : values.values)
      largest = max(largest, bits_as<uint32_t>(value) & 0x7fffffff);
    return largest;
  }

  __device__ void set_tile_scale(const Place& at, int tile, float scale) const {
    std::byte* const to = at.tile_scales + sizeof(float) * tile;  // What is written is not strided.
    if (tile_scales_.alignment >= 4) {
      *reinterpret_cast<float*>(to) = scale;
    } else {
      for (int b = 0; b < 4; ++b) to[b] = static_cast<std::byte>(bits_as<uint32_t>(scale) >> 8 * b);
    }
  }

  Rows tile_scales_;
  int tile_width_ = 0;
  float least_scale_ = 0;
  bool scale_divides_ = false;
  Table scale_;
  Table offset_;
};

}  // namespace latentops::cuda
