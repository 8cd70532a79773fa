// The scales that a cache's rows hold, and the 4-bit values that go with one kind of them.
#pragma once

#include <cstdint>

#include "core/formats.h"
#include "latentops/numbers.h"

namespace latentops {

// e2m1's magnitudes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6, by a code's low three bits. From 1 on, those
// are a float's last bits of exponent and first of fraction. The fourth bit is the sign.
LATENTOPS_ANYWHERE constexpr float from_e2m1(uint32_t code) {
  const uint32_t size = code & 7;
  const float magnitude =
      size < 2 ? 0.5F * static_cast<float>(size) : bits_as<float>((size + 252) << 22);
  return code < 8 ? magnitude : -magnitude;
}

// Counts the midpoints that the magnitude has passed. A tie goes to the even code, and NaN to 0.
LATENTOPS_ANYWHERE constexpr uint32_t to_e2m1(float value) {
  const auto bits = bits_as<uint32_t>(value);
  const auto size = bits_as<float>(bits & 0x7fffffff);
  const auto count = [](auto... passed) { return (static_cast<uint32_t>(passed) + ...); };
  return bits >> 31 << 3 | count(size > 0.25F, size >= 0.75F, size > 1.25F, size >= 1.75F,
                                 size > 2.5F, size >= 3.5F, size > 5.0F);
}

// The stored bits of a group's scale, from its largest magnitude, which is NaN if any value is.
LATENTOPS_ANYWHERE constexpr uint32_t encode_scale(ScaleType type, DType values, float largest,
                                                   float least) {
  if (type == ScaleType::e4m3) {  // It goes with e2m1. 2^-9 is its least, and it saturates.
    const float scale = largest / 6;
    return from_float<Fp8E4M3>(scale < 0x1p-9F ? 0x1p-9F : scale).bits;
  }
  const auto bits = bits_as<uint32_t>(scale_for_group(values, largest, least));
  return type == ScaleType::e8m0 ? bits >> 23 & 0xff : bits;
}

// Unlike in a float's exponent, 0 is a power of two as well, and 255 is NaN.
LATENTOPS_ANYWHERE constexpr float from_e8m0(uint32_t byte) {
  return bits_as<float>(byte << 23 | (byte == 0 || byte == 255 ? 1U << 22 : 0));
}

constexpr float decode_scale(ScaleType type, uint32_t bits) {
  if (type == ScaleType::fp32) return bits_as<float>(bits);
  return type == ScaleType::e8m0 ? from_e8m0(bits) : to_float(Fp8E4M3{static_cast<uint8_t>(bits)});
}

}  // namespace latentops
