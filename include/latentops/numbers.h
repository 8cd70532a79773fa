// The storage types, and their scalar conversions. All is constexpr and free of library calls, so
// any back end can use it. The vector conversions in simd/ must give the same bits.
#pragma once

#include <cstdint>
#include <limits>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

#include "latentops/anywhere.h"
#include "latentops/tensor.h"

namespace latentops {

// A float narrower than fp32. kLargest is the code of its largest finite value.
template <class Bits, int kMantissa, uint32_t kLargest>
struct SmallFloat {
  static constexpr int kWidth = 8 * sizeof(Bits);
  static constexpr int kMantissaBits = kMantissa;
  static constexpr int kBias = (1 << (kWidth - kMantissa - 2)) - 1;
  static constexpr uint32_t kMaxCode = kLargest;
  static constexpr uint32_t kNanCode = (1U << (kWidth - 1)) - 1;
  static constexpr bool kHasInfinity = kLargest + 1 < kNanCode;
  // 8-bit floats hold quantised values, which saturate. The others overflow to infinity.
  static constexpr uint32_t kOverflowCode = kWidth == 8 ? kLargest : kLargest + 1;

  Bits bits;
};

using Fp16 = SmallFloat<uint16_t, 10, 0x7bff>;
using Bf16 = SmallFloat<uint16_t, 7, 0x7f7f>;
using Fp8E4M3 = SmallFloat<uint8_t, 3, 0x7e>;  // has no infinity: 0x7f is its NaN
using Fp8E5M2 = SmallFloat<uint8_t, 2, 0x7b>;

template <class T>
constexpr float to_float(T value) {
  if constexpr (std::is_arithmetic_v<T>) {
    return static_cast<float>(value);
  } else if constexpr (std::is_same_v<T, Bf16>) {
    return bits_as<float>(uint32_t{value.bits} << 16);
  } else {
    const uint32_t code = value.bits & T::kNanCode;
    float magnitude = 0;
    if (code > T::kMaxCode) {
      magnitude = T::kHasInfinity && code == T::kMaxCode + 1
                      ? std::numeric_limits<float>::infinity()
                      : std::numeric_limits<float>::quiet_NaN();
    } else if (code >> T::kMantissaBits == 0) {
      magnitude = static_cast<float>(code) / (1U << (T::kBias - 1 + T::kMantissaBits));
    } else {
      magnitude = bits_as<float>((code << (23 - T::kMantissaBits)) + ((127 - T::kBias) << 23));
    }
    return code == value.bits ? magnitude : -magnitude;
  }
}

// Rounds to nearest, ties to even. int8 saturates, and takes NaN as 0.
template <class T>
LATENTOPS_ANYWHERE constexpr T from_float(float value) {
  const auto bits = bits_as<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7fffffff;
  const bool is_nan = magnitude > 0x7f800000;
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else if constexpr (std::is_same_v<T, int8_t>) {
    if (is_nan) return 0;
    if (value <= -128 || value >= 127) return value < 0 ? -128 : 127;
    constexpr float kNoFraction = 0x1.8p23F;  // Sums of this size are whole numbers.
    return static_cast<int8_t>(value + kNoFraction - kNoFraction);
  } else {
    // Drop the bits that T has no room for: more of them below its smallest normal exponent.
    constexpr int kSmallest = 128 - T::kBias;
    const int exponent = magnitude < 1U << 23 ? 1 : static_cast<int>(magnitude >> 23);
    const uint32_t significand = magnitude - (static_cast<uint32_t>(exponent - 1) << 23);
    const int below = exponent < kSmallest ? kSmallest - exponent : 0;
    const int dropped = 23 - T::kMantissaBits + below;
    uint32_t code = 0;
    if (dropped <= 24) {
      const uint32_t odd = significand >> dropped & 1;
      code = (significand + (1U << (dropped - 1)) - 1 + odd) >> dropped;
      code += static_cast<uint32_t>(exponent + below - kSmallest) << T::kMantissaBits;
    }
    if (code > T::kMaxCode) code = is_nan ? T::kNanCode : T::kOverflowCode;
    return {static_cast<decltype(T::bits)>(code | bits >> 31 << (T::kWidth - 1))};
  }
}

// The scale of a group of 8-bit values, from its largest magnitude, which is NaN if any value is.
LATENTOPS_ANYWHERE constexpr float scale_for_group(DType type, float largest, float least) {
  if (type == DType::int8) return largest / 127;
  const float scale = largest / 448;
  if (scale > least) {  // Round up to a power of two.
    return bits_as<float>((bits_as<uint32_t>(scale) + 0x7fffff) & 0x7f800000);
  }
  return scale <= least ? least : scale;
}

// Its name in release 0.1.0.
LATENTOPS_ANYWHERE constexpr float tile_scale(DType type, float largest, float least) {
  return scale_for_group(type, largest, least);
}

// A schema has let through a type that its kernels lack.
[[noreturn, gnu::cold, gnu::noinline]] inline void no_kernel_for(std::string_view types) {
  throw std::logic_error("[latentops] no kernel is built for " + std::string(types));
}

// Calls visitor(T{}) for fp16, bf16 or fp32.
template <class Visitor>
[[gnu::always_inline]] constexpr auto visit_float(DType type, Visitor visitor) {
  switch (type) {
    case DType::fp16: return visitor(Fp16{});
    case DType::bf16: return visitor(Bf16{});
    case DType::fp32: return visitor(float{});
    default: no_kernel_for(name_of(type));
  }
}

// The same for any type that a cache may have.
template <class Visitor>
[[gnu::always_inline]] constexpr auto visit_stored(DType type, Visitor visitor) {
  switch (type) {
    case DType::int8: return visitor(int8_t{});
    case DType::fp8_e4m3fn: return visitor(Fp8E4M3{});
    case DType::fp8_e5m2: return visitor(Fp8E5M2{});
    default: return visit_float(type, visitor);
  }
}

// No call mixes fp16 with bf16, so kernels for that need not be built.
template <class... T>
inline constexpr bool kMixesHalves =
    (std::is_same_v<T, Fp16> || ...) && (std::is_same_v<T, Bf16> || ...);

constexpr bool is_quantised(DType type) {
  return type == DType::int8 || type == DType::fp8_e4m3fn || type == DType::fp8_e5m2;
}

LATENTOPS_ANYWHERE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
LATENTOPS_ANYWHERE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr double kWideInfinity = std::numeric_limits<double>::infinity();

}  // namespace latentops
