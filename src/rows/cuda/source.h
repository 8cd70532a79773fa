// A RowSource as a kernel sees it: rows, and the scales that turn stored values into real ones.
#pragma once

#include <cstddef>
#include <cstdint>

#include "rows/cuda/rows.h"

namespace latentops::cuda {

// Scales or offsets: 1, width or heads * width values in fp32, of any rank and strides.
class Table {
 public:
  Table() = default;
  Table(const Tensor* tensor, int64_t width) {
    if (tensor == nullptr || width == 0) return;
    data_ = tensor->data;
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
    if (width_ == 0) return Octet::all(*static_cast<const float*>(data_));
    if (is_aligned_) return load_floats(static_cast<const float*>(data_) + first + column);
    return Octet::one_by_one([&](int i) { return value_at(first + min(column + i, width_ - 1)); });
  }

 private:
  [[gnu::noinline]] __device__ float value_at(int64_t position) const {
    return *reinterpret_cast<const float*>(elements_.at(position));
  }

  const void* data_ = nullptr;
  Strided elements_;
  int width_ = 0;  // 0 if one value serves all
  int head_pitch_ = 0;
  bool is_aligned_ = false;
};

// Its methods take no rows whose scales are bytes; see AnySource.
class Source : public Rows {
 public:
  // Where a row lies.
  struct Place {
    std::byte* values;
    std::byte* group_scales;
    int64_t head;
  };

  Source() = default;
  explicit Source(const RowSource& part)
      : Rows(part),
        group_scales_(part.groups.layout, DType::fp32, part.group_count()),
        group_width_(static_cast<int>(part.groups.width)),
        body_width_(static_cast<int>(part.body_width())),
        least_scale_(part.groups.least),
        scale_type_(part.groups.type),
        scale_divides_(part.scale_divides),
        scale_(part.scale, part.width),
        offset_(part.offset, part.width) {
    bytes = static_cast<int>(part.row_bytes());
  }

  __device__ Place place(int64_t slot, int64_t head = 0) const {
    return {layout.row(slot, head),
            has_group_scales() ? group_scales_.layout.row(slot, 0) : nullptr, head};
  }

  __device__ bool has_group_scales() const { return group_width_ > 0; }

  __device__ float group_scale_at(const Place& at, int column) const {
    const int group = group_of(column);
    if (group_scales_.alignment >= 4) return reinterpret_cast<const float*>(at.group_scales)[group];
    return bits_as<float>(group_scales_.gather_word(at.group_scales, 4 * group));
  }

  // The real values, from those stored at that place.
  __device__ Octet decoded(Octet stored, const Place& at, int column) const {
    if (has_group_scales()) {
      stored = stored * group_scale_at(at, column);
    } else if (scale_) {
      if (offset_) stored = stored - offset_.at(at.head, column);
      const Octet scale = scale_.at(at.head, column);
      stored = scale_divides_ ? stored * scale
                              : Octet::of([&](int i) { return __fdividef(stored[i], scale[i]); });
    }
    if (column + kOctet <= width) return stored;
    return Octet::of([&](int i) { return column + i < width ? stored[i] : 0; });
  }

  __device__ Octet read(const Place& at, int column) const {
    return decoded(load<Types::stored>(at.values, column), at, column);
  }

  // For a source without group scales.
  __device__ void write(const Place& at, int column, Octet values) const {
    if (scale_) {
      const Octet scale = scale_.at(at.head, column);
      values = scale_divides_ ? values * (1 / scale[0]) : values * scale;
      if (offset_) values = values + offset_.at(at.head, column);
    }
    store<Types::stored>(at.values, column, values);
  }

  // Half a warp writes the row whose octets are octet_at(column).
  template <class OctetAt>
  __device__ void write_row(const Place& at, OctetAt octet_at) const {
    static_assert(kRowStep == kScaleGroup);
    // A group that is a whole row takes a pass of its own to measure.
    const bool is_one_group = has_group_scales() && group_width_ != kScaleGroup;
    uint32_t largest = 0;
    for (int column = first_column(); is_one_group && column < width; column += kRowStep)
      largest = max(largest, largest_bits(octet_at(column)));
    if (is_one_group) largest = HalfWarp::largest(largest);

#pragma unroll 1
    for (int first = 0; first < width; first += kRowStep) {
      const int column = first + first_column();
      Octet values = column < width ? octet_at(column) : Octet{};
      if (has_group_scales()) {
        if (!is_one_group) largest = HalfWarp::largest(largest_bits(values));
        const float scale = scale_for_group(type, bits_as<float>(largest), least_scale_);
        if (column < width && column == group_of(column) * kScaleGroup)
          set_group_scale(at, group_of(column), scale);
        const float boost = scale < 0x1p-64F ? 0x1p64F : 1;  // or its reciprocal might overflow
        values = values * boost * (1 / (scale * boost));
      }
      if (column < width) write(at, column, values);
    }
  }

  // Half a warp copies a row's very bytes to a part that encodes alike.
  __device__ void copy_stored(const Place& at, const Source& target, const Place& to) const {
    copy(at.values, target, to.values);
    for (int group = HalfWarp::member(); group < group_scales_.width; group += HalfWarp::kSize)
      target.set_group_scale(to, group, group_scale_at(at, group * kScaleGroup));
  }

  // Half a warp compares the scales of two parts that share a format.
  __device__ bool has_the_scales_of(const Source& other) const {
    if (!scale_) return true;
    bool differs = false;
    const auto compare = [&](const Table& a, const Table& b, int column) {
      const Octet first = a ? a.at(0, column) : Octet{};
      const Octet second = b ? b.at(0, column) : Octet{};
#pragma unroll
      for (int i = 0; i < kOctet; ++i) differs |= first[i] != second[i];
    };
    for (int column = first_column(); column < width; column += kRowStep) {
      compare(scale_, other.scale_, column);
      compare(offset_, other.offset_, column);
    }
    return !HalfWarp::any(differs);
  }

 private:
  friend class AnySource;

  __device__ int group_of(int column) const {
    return group_width_ == kScaleGroup ? column / kScaleGroup : 0;
  }

  // As integers, magnitudes keep their order, and NaN is the largest.
  __device__ static uint32_t largest_bits(const Octet& values) {
    uint32_t largest = 0;
#pragma unroll
    for (const float value : values.values)
      largest = max(largest, bits_as<uint32_t>(value) & 0x7fffffff);
    return largest;
  }

  __device__ void set_group_scale(const Place& at, int group, float scale) const {
    if (group_scales_.alignment >= 4) {
      reinterpret_cast<float*>(at.group_scales)[group] = scale;
    } else {
      group_scales_.scatter_word(at.group_scales, 4 * group, bits_as<uint32_t>(scale));
    }
  }

  Rows group_scales_;
  int group_width_ = 0;
  int body_width_ = 0;
  float least_scale_ = 0;
  ScaleType scale_type_ = ScaleType::fp32;
  bool scale_divides_ = false;
  Table scale_;
  Table offset_;
};

}  // namespace latentops::cuda
