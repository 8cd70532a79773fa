// The scales that a cache's rows hold, and the 4-bit values that go with one kind of them.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/formats.h"
#include "latentops/numbers.h"

namespace latentops {

// The magnitudes of e2m1, by the low three bits of a code. The fourth is the sign.
inline constexpr std::array<float, 8> kE2M1Magnitudes = {0, 0.5, 1, 1.5, 2, 3, 4, 6};

constexpr float from_e2m1(uint32_t code) {
  return code < 8 ? kE2M1Magnitudes[code] : -kE2M1Magnitudes[code - 8];
}

// Counts the midpoints that the magnitude has passed. A tie goes to the even code, and NaN to 0.
constexpr uint32_t to_e2m1(float value) {
  const auto bits = bits_as<uint32_t>(value);
  const auto size = bits_as<float>(bits & 0x7fffffff);
  const auto count = [](auto... passed) { return (static_cast<uint32_t>(passed) + ...); };
  return bits >> 31 << 3 | count(size > 0.25F, size >= 0.75F, size > 1.25F, size >= 1.75F,
                                 size > 2.5F, size >= 3.5F, size > 5.0F);
}

// The stored bits of a group's scale, from its largest magnitude, which is NaN if any value is.
constexpr uint32_t encode_scale(ScaleType type, DType values, float largest, float least) {
  if (type == ScaleType::e4m3) {  // 2^-9 is its least, and it saturates at its greatest.
    return from_float<Fp8E4M3>(std::max(largest / kE2M1Magnitudes.back(), 0x1p-9F)).bits;
  }
  const auto bits = bits_as<uint32_t>(scale_for_group(values, largest, least));
  return type == ScaleType::e8m0 ? bits >> 23 & 0xff : bits;
}

constexpr float decode_scale(ScaleType type, uint32_t bits) {
  if (type == ScaleType::fp32) return bits_as<float>(bits);
  if (type == ScaleType::e4m3) return to_float(Fp8E4M3{static_cast<uint8_t>(bits)});
  // Unlike a float's exponent, 0 is a power of two as well, and 255 is NaN.
  return bits_as<float>(bits << 23 | (bits == 0 || bits == 255 ? 1U << 22 : 0));
}

}  // namespace latentops
