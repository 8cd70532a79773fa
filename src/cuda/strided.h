// A tensor of any rank and strides, by row-major position.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/walk.h"
#include "cuda/alarm.h"
#include "cuda/warp.h"

namespace latentops::cuda {

class Strided {
 public:
  Strided() = default;

  static Strided elements_of(const Tensor& tensor) { return {tensor, tensor.shape, -1}; }
  // Its rows, broadcast to those of `shape`.
  static Strided rows_of(const Tensor& tensor, const Dims& shape) { return {tensor, shape, -2}; }

  __device__ std::byte* at(int64_t position) const {
    std::byte* address = data_;
#pragma unroll 1
    for (int a = 1; a < rank_; ++a) {
      const Division split = divide(position, axes_[a - 1].size);
      address += split.remainder * axes_[a - 1].stride;
      position = split.quotient;
    }
    return address + position * outer_stride_;
  }

  LATENTOPS_ANYWHERE explicit operator bool() const { return data_ != nullptr; }

  // A power of two that divides this divides every address.
  uint64_t address_bits() const {
    auto bits = reinterpret_cast<uintptr_t>(data_);
    for (int a = 0; a < rank_; ++a) bits |= axes_[a].stride;
    return bits;
  }

 private:
  struct Axis {
    int64_t size;
    int64_t stride;  // in bytes
  };

  // An axis that continues the one within it only lengthens that.
  Strided(const Tensor& tensor, const Dims& shape, int innermost)
      : data_(static_cast<std::byte*>(tensor.data)) {
    for (int axis = innermost; axis >= -shape.rank() && tensor.elements() > 0; --axis) {
      const int64_t stride = byte_stride(tensor, axis);
      if (shape[axis] == 1) continue;
      if (rank_ > 0 && stride == outer_stride_ * axes_[rank_ - 1].size) {
        axes_[rank_ - 1].size *= shape[axis];
      } else {
        axes_[rank_++] = {shape[axis], outer_stride_ = stride};
      }
    }
  }

  std::byte* data_ = nullptr;
  int64_t outer_stride_ = 0;
  int rank_ = 0;
  Axis axes_[kMaxRank] = {};  // innermost first
};

// An int32 or int64 tensor whose values the host has not seen.
class Indices {
 public:
  static constexpr int64_t kSkipped = -1;

  Indices() = default;
  Indices(const Tensor* tensor, const char* name, const Queue& queue) {
    if (tensor == nullptr) return;
    elements_ = Strided::elements_of(*tensor);
    is_int64_ = tensor->dtype == DType::int64;
    alarm_ = Alarm(queue, name);
  }

  __device__ explicit operator bool() const { return static_cast<bool>(elements_); }
  __device__ const Alarm& alarm() const { return alarm_; }

  __device__ int64_t unchecked(int64_t position) const {
    const std::byte* const at = elements_.at(position);
    return is_int64_ ? *reinterpret_cast<const int64_t*>(at)
                     : *reinterpret_cast<const int32_t*>(at);
  }

  // These give kSkipped for a value that is out of range. Only the first allows a negative one.
  __device__ int64_t below(int64_t limit, int64_t position) const {
    const int64_t value = unchecked(position);
    if (value >= limit) alarm_.raise(Rule::below, limit, value, position);
    return value >= 0 && value < limit ? value : kSkipped;
  }
  __device__ int64_t from_zero_below(int64_t limit, int64_t position) const {
    const int64_t value = unchecked(position);
    if (value >= 0 && value < limit) return value;
    alarm_.raise(Rule::from_zero_below, limit, value, position);
    return kSkipped;
  }

 private:
  Strided elements_;
  bool is_int64_ = false;
  Alarm alarm_;
};

}  // namespace latentops::cuda
