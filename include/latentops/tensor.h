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

// What the library and its bindings know of an element type.
struct TypeTraits {
  DType type;
  std::string_view name;       // ours, as in messages and options
  std::string_view long_name;  // NumPy's, torch's and MindSpore's
  int64_t bytes;
  bool is_floating;
  uint8_t dlpack_code;  // DLDataTypeCode
};

// In the order of the enum.
inline constexpr std::array<TypeTraits, 12> kTypes = {{
    {DType::none, "no tensor", "", 1, false, 255},
    {DType::fp32, "fp32", "float32", 4, true, 2},
    {DType::fp16, "fp16", "float16", 2, true, 2},
    {DType::bf16, "bf16", "bfloat16", 2, true, 4},
    {DType::fp8_e4m3fn, "fp8_e4m3fn", "float8_e4m3fn", 1, true, 10},
    {DType::fp8_e5m2, "fp8_e5m2", "float8_e5m2", 1, true, 12},
    {DType::int8, "int8", "int8", 1, false, 0},
    {DType::int32, "int32", "int32", 4, false, 0},
    {DType::int64, "int64", "int64", 8, false, 0},
    {DType::uint8, "uint8", "uint8", 1, false, 1},
    {DType::boolean, "bool", "bool", 1, false, 6},
    {DType::fp64, "fp64", "float64", 8, true, 2},
}};

// A number from C may be no type at all. It then has the traits of `none`.
constexpr const TypeTraits& traits_of(DType type) {
  const auto number = static_cast<size_t>(type);
  return kTypes[number < kTypes.size() ? number : 0];
}

// DType::none if there is no such type.
constexpr DType type_with_long_name(std::string_view long_name) {
  for (const TypeTraits& known : kTypes) {
    if (known.long_name == long_name) return known.type;
  }
  return DType::none;
}

constexpr std::string_view name_of(DType type) {
  return traits_of(type).type == type ? traits_of(type).name : "an unknown type";
}

constexpr std::string_view name_of(DeviceType type) {
  switch (type) {
    case DeviceType::cpu: return "cpu";
    case DeviceType::cuda: return "cuda";
  }
  return "an unknown device";
}

// Bytes in one element.
constexpr int64_t size_of(DType type) { return traits_of(type).bytes; }

constexpr bool is_floating(DType type) { return traits_of(type).is_floating; }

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
