// Eight neighbouring values: what a thread loads, converts and stores at a time. In a 16-bit type
// that is one access of 16 bytes.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

#include "latentops/numbers.h"

namespace latentops::cuda {

inline constexpr int kOctet = 8;

// Registers cannot be indexed at run time, so every loop over an octet is unrolled.
struct Octet {
  float values[kOctet];

  template <class ValueAt>
  __device__ static Octet of(ValueAt value_at) {
    Octet octet;
#pragma unroll
    for (int i = 0; i < kOctet; ++i) octet.values[i] = value_at(i);
    return octet;
  }
  __device__ static Octet all(float value) {
    return of([=](int) { return value; });
  }

  __device__ float operator[](int i) const { return values[i]; }
  __device__ Octet operator*(float factor) const {
    return of([&](int i) { return values[i] * factor; });
  }
  __device__ Octet operator*(const Octet& other) const {
    return of([&](int i) { return values[i] * other[i]; });
  }
  __device__ Octet operator+(const Octet& other) const {
    return of([&](int i) { return values[i] + other[i]; });
  }
  __device__ Octet operator-(const Octet& other) const {
    return of([&](int i) { return values[i] - other[i]; });
  }

  // For an index that is known only at run time.
  __device__ float pick(int index) const {
    float picked = values[0];
#pragma unroll
    for (int i = 1; i < kOctet; ++i) picked = index == i ? values[i] : picked;
    return picked;
  }

  // As of(), with one copy of a long function in place of eight.
  template <class ValueAt>
  __device__ static Octet one_by_one(ValueAt value_at) {
    Octet octet{};
#pragma unroll 1
    for (int next = 0; next < kOctet; ++next) {
      const float value = value_at(next);
      octet = of([&](int i) { return i == next ? value : octet[i]; });
    }
    return octet;
  }
};

// An octet's bytes in a stored type. Narrow types use only the first words.
struct Packed {
  uint32_t words[kOctet];
};

// Two values, in the low bits of a word.
template <class T>
__device__ uint32_t pack_pair(float a, float b) {
  if constexpr (std::is_same_v<T, __half>) {
    const __half2_raw pair = __floats2half2_rn(a, b);
    return pair.x | uint32_t{pair.y} << 16;
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(a, b);
    return pair.x | uint32_t{pair.y} << 16;
  } else if constexpr (std::is_same_v<T, int8_t>) {
    return static_cast<uint8_t>(from_float<T>(a)) | uint32_t{static_cast<uint8_t>(from_float<T>(b))}
                                                        << 8;
  } else {
    return __nv_cvt_float2_to_fp8x2(make_float2(a, b), __NV_SATFINITE,
                                    std::is_same_v<T, Fp8E4M3> ? __NV_E4M3 : __NV_E5M2);
  }
}

template <class T>
__device__ float2 unpack_pair(uint32_t bits) {
  if constexpr (std::is_same_v<T, __half>) {
    __half2_raw pair{};
    pair.x = static_cast<uint16_t>(bits);
    pair.y = static_cast<uint16_t>(bits >> 16);
    return __half22float2(pair);
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return make_float2(bits_as<float>(bits << 16), bits_as<float>(bits & 0xffff0000));
  } else if constexpr (std::is_same_v<T, int8_t>) {
    return make_float2(static_cast<int8_t>(bits), static_cast<int8_t>(bits >> 8));
  } else if constexpr (std::is_same_v<T, Fp8E5M2>) {  // the high byte of an fp16
    return unpack_pair<__half>(__byte_perm(bits, 0, 0x1404));
  } else {
    // sm_80 has no instruction for it. In an fp16's fields, the code is its value over 256. Only
    // NaN's carries when 1 is added, and that carry fills the exponent.
    const uint32_t codes = __byte_perm(bits, 0, 0x1404);
    const uint32_t sizes = codes & 0x7f007f00;
    const uint32_t is_nan = (sizes + 0x01000100) & 0x80008000;
    const float2 small = unpack_pair<__half>((codes & 0x80008000) | (sizes | is_nan) >> 1);
    return make_float2(small.x * 256, small.y * 256);
  }
}

template <class T>
__device__ Packed pack(const Octet& octet) {
  Packed packed{};
#pragma unroll
  for (int i = 0; i < kOctet; i += 2) {
    if constexpr (sizeof(T) == 4) {
      packed.words[i] = bits_as<uint32_t>(octet[i]);
      packed.words[i + 1] = bits_as<uint32_t>(octet[i + 1]);
    } else {
      packed.words[i * sizeof(T) / 4] |= pack_pair<T>(octet[i], octet[i + 1])
                                         << (i * sizeof(T) % 4 * 8);
    }
  }
  return packed;
}

template <class T>
__device__ Octet unpack(const Packed& packed) {
  return Octet::of([&](int i) {
    if constexpr (sizeof(T) == 4) {
      return bits_as<float>(packed.words[i]);
    } else {
      const int byte = i / 2 * 2 * static_cast<int>(sizeof(T));
      const float2 pair = unpack_pair<T>(packed.words[byte / 4] >> (byte % 4 * 8));
      return i % 2 == 0 ? pair.x : pair.y;
    }
  });
}

// For values of kSize bytes, at an address that is a multiple of 16, or of 8 if that is all of
// them.
template <int kSize>
__device__ Packed load_aligned(const void* from) {
  if constexpr (kSize == 1) {
    const uint2 all = *static_cast<const uint2*>(from);
    return {{all.x, all.y}};
  } else {
    const uint4 low = *static_cast<const uint4*>(from);
    const uint4 high = kSize == 4 ? static_cast<const uint4*>(from)[1] : uint4{};
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }
}

template <int kSize>
__device__ void store_aligned(void* to, const Packed& packed) {
  const auto& w = packed.words;
  if constexpr (kSize == 1) *static_cast<uint2*>(to) = {w[0], w[1]};
  if constexpr (kSize >= 2) *static_cast<uint4*>(to) = {w[0], w[1], w[2], w[3]};
  if constexpr (kSize == 4) static_cast<uint4*>(to)[1] = {w[4], w[5], w[6], w[7]};
}

__device__ inline Octet load_floats(const void* from) {
  return unpack<float>(load_aligned<4>(from));
}
__device__ inline void store_floats(void* to, const Octet& octet) {
  store_aligned<4>(to, pack<float>(octet));
}

// Which types a kernel must be ready for.
enum class Types { floats, stored };

// Calls visitor(T{}). All of a warp takes one branch, so this is cheap, and one kernel serves all.
template <Types kTypes, class Visitor>
__device__ auto visit(DType type, Visitor visitor) {
  if (type == DType::bf16) return visitor(__nv_bfloat16{});
  if (type == DType::fp16) return visitor(__half{});
  if constexpr (kTypes == Types::stored) {
    if (type == DType::fp8_e4m3fn) return visitor(Fp8E4M3{});
    if (type == DType::int8) return visitor(int8_t{});
    if (type == DType::fp8_e5m2) return visitor(Fp8E5M2{});
  }
  return visitor(float{});
}

}  // namespace latentops::cuda
