// Views of memory that the caller owns. All of it is inline, as a plug-in links no library.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>

#include "latentops/error.h"

namespace latentops {

// The numbers are part of the C ABI.
enum class DType : int32_t {
  none,
  fp32,
  fp16,
  bf16,
  fp8_e4m3fn,
  fp8_e5m2,
  int8,
  int32,
  int64,
  uint8,
  boolean,
  fp64
};
enum class DeviceType : int32_t { cpu, cuda };

constexpr std::string_view name_of(DType type) {
  switch (type) {
    case DType::none: return "no tensor";
    case DType::fp32: return "fp32";
    case DType::fp16: return "fp16";
    case DType::bf16: return "bf16";
    case DType::fp8_e4m3fn: return "fp8_e4m3fn";
    case DType::fp8_e5m2: return "fp8_e5m2";
    case DType::int8: return "int8";
    case DType::int32: return "int32";
    case DType::int64: return "int64";
    case DType::uint8: return "uint8";
    case DType::boolean: return "bool";
    case DType::fp64: return "fp64";
  }
  return "an unknown type";
}

constexpr std::string_view name_of(DeviceType type) {
  switch (type) {
    case DeviceType::cpu: return "cpu";
    case DeviceType::cuda: return "cuda";
  }
  return "an unknown device";
}

// Bytes in one element.
constexpr int64_t size_of(DType type) {
  switch (type) {
    case DType::fp64:
    case DType::int64: return 8;
    case DType::fp32:
    case DType::int32: return 4;
    case DType::fp16:
    case DType::bf16: return 2;
    case DType::fp8_e4m3fn:
    case DType::fp8_e5m2:
    case DType::int8:
    case DType::uint8:
    case DType::boolean:
    case DType::none: break;
  }
  return 1;
}

constexpr bool is_floating(DType type) {
  return (type >= DType::fp32 && type <= DType::fp8_e5m2) || type == DType::fp64;
}

struct Device {
  DeviceType type = DeviceType::cpu;
  int32_t index = 0;

  bool operator==(const Device&) const = default;
};

inline constexpr int kMaxRank = 8;

// A shape or its strides. Negative axes count from the end.
class Dims {
 public:
  Dims() = default;
  Dims(std::initializer_list<int64_t> values) : Dims(std::span(values.begin(), values.size())) {}
  explicit Dims(std::span<const int64_t> values) { assign(values); }

  void assign(std::span<const int64_t> values) {
    if (values.size() > kMaxRank) refuse_rank(values.size());
    rank_ = static_cast<int>(values.size());
    // A fixed count unrolls. A variable one becomes a call to memcpy.
    for (int axis = 0; axis < kMaxRank; ++axis) values_[axis] = axis < rank_ ? values[axis] : 0;
  }

  int rank() const { return rank_; }
  int64_t& operator[](int axis) { return values_[axis < 0 ? axis + rank_ : axis]; }
  int64_t operator[](int axis) const { return values_[axis < 0 ? axis + rank_ : axis]; }
  const int64_t* begin() const { return values_.data(); }
  const int64_t* end() const { return values_.data() + rank_; }
  bool operator==(const Dims& other) const {
    bool equal = rank_ == other.rank_;
    for (int axis = 0; equal && axis < rank_; ++axis) equal = values_[axis] == other.values_[axis];
    return equal;
  }

 private:
  [[noreturn]] static void refuse_rank(size_t rank) {
    refuse(ErrorKind::value, "[Dims] values", "at most " + std::to_string(kMaxRank) + " axes",
           std::to_string(rank));
  }

  int rank_ = 0;
  std::array<int64_t, kMaxRank> values_{};
};

inline std::string to_text(const Dims& dims) {
  std::string joined;
  for (const int64_t size : dims) joined.append(joined.empty() ? "" : ", ") += std::to_string(size);
  return '[' + joined + ']';
}

// Row-major strides, in elements.
inline Dims dense_strides(const Dims& shape) {
  Dims strides = shape;
  uint64_t stride = 1;  // May wrap; operators refuse such a shape.
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    strides[axis] = static_cast<int64_t>(stride);
    stride *= static_cast<uint64_t>(shape[axis]);
  }
  return strides;
}

// A strided view. It owns nothing. A default-constructed one stands for an absent argument.
// Its layout is latentops_view's, which plug-ins rely on.
struct Tensor {
  // A pointer to const makes a read-only view, which no operator will write.
  struct Pointer {
    Pointer(std::nullptr_t) {}
    Pointer(void* pointer) : address(pointer) {}
    Pointer(const void* pointer) : address(const_cast<void*>(pointer)), is_const(true) {}

    void* address = nullptr;
    bool is_const = false;
  };

  Tensor() = default;
  Tensor(Pointer first, DType type, const Dims& sizes)
      : Tensor(first, type, sizes, dense_strides(sizes)) {}
  Tensor(Pointer first, DType type, const Dims& sizes, const Dims& steps)
      : data(first.address), dtype(type), read_only(first.is_const), shape(sizes), strides(steps) {}

  explicit operator bool() const { return dtype != DType::none; }
  int rank() const { return shape.rank(); }
  int64_t elements() const {
    uint64_t count = 1;
    for (const int64_t size : shape) count *= static_cast<uint64_t>(size);
    return static_cast<int64_t>(count);
  }

  // Positions [begin, end) of one axis.
  Tensor slice(int axis, int64_t begin, int64_t end) const {
    if (axis < -rank() || axis >= rank())
      refuse(ErrorKind::value, "[slice] axis", "an axis of " + to_text(shape),
             std::to_string(axis));
    if (begin < 0 || begin > end || end > shape[axis]) {
      refuse(ErrorKind::index, "[slice] begin, end",
             "a range within 0 to " + std::to_string(shape[axis]),
             std::to_string(begin) + " to " + std::to_string(end));
    }
    Tensor part = *this;
    part.shape[axis] = end - begin;
    if (data != nullptr && begin > 0 && part.elements() > 0)
      part.data = static_cast<std::byte*>(data) + begin * strides[axis] * size_of(dtype);
    return part;
  }

  void* data = nullptr;
  DType dtype = DType::none;
  Device device;
  bool read_only = false;
  Dims shape;
  Dims strides;  // in elements; zero and negative strides are allowed
};

// What an output must look like.
struct TensorSpec {
  DType dtype = DType::none;
  Dims shape;
};

}  // namespace latentops
