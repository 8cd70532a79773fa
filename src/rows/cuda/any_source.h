// A Source that may also be in one of DeepSeek V4's formats, whose scales are bytes. Those take
// narrow accesses and more registers, so the kernels that are short of them have a form without.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/scales.h"
#include "rows/cuda/source.h"

namespace latentops::cuda {

class AnySource {
 public:
  using Place = Source::Place;

  __device__ explicit AnySource(const Source& source) : source_(source) {}

  __device__ Octet read(const Place& at, int column) const {
    if (!has_byte_scales()) return source_.read(at, column);
    const int body = source_.body_width_;
    if (column >= body) {
      return Octet::one_by_one([&](int i) {
        const int first = 2 * (column + i) - body;
        return bits_as<float>(get(value_byte(at, first)) << 16 | get(value_byte(at, first + 1))
                                                                     << 24);
      });
    }
    const float scale = scale_of(get(scale_byte(at, column / source_.group_width_)));
    if (source_.type != kE2M1) return source_.load<Types::stored>(at.values, column) * scale;
    return Octet::one_by_one([&](int i) {
      return from_e2m1(get(value_byte(at, (column + i) / 2)) >> (i % 2 * 4) & 15) * scale;
    });
  }

  // Half a warp writes the row whose octets are octet_at(column).
  template <class OctetAt>
  __device__ void write_row(const Place& at, OctetAt octet_at) const {
    if (!has_byte_scales()) return source_.write_row(at, octet_at);
    const int group = source_.group_width_;
#pragma unroll 1
    for (int first = 0; first < source_.width; first += kRowStep) {
      const int column = first + first_column();
      const Octet values = column < source_.width ? octet_at(column) : Octet{};
      uint32_t largest = Source::largest_bits(values);
      for (int distance = 1; distance * kOctet < group; distance *= 2)
        largest = max(largest, __shfl_xor_sync(HalfWarp::mask(), largest, distance));
      if (column >= source_.width) continue;
      const bool is_tail = column >= source_.body_width_;
      const uint32_t byte = is_tail ? 0
                                    : encode_scale(source_.scale_type_, source_.type,
                                                   bits_as<float>(largest), source_.least_scale_);
      if (column % group == 0) scale_byte(at, column / group) = static_cast<std::byte>(byte);
      if (is_tail) {
        put<2 * kOctet>(at, 2 * column - source_.body_width_, pack<__nv_bfloat16>(values));
      } else {
        store_scaled(at, column, values, scale_of(byte));
      }
    }
  }

  // Half a warp copies a row's very bytes to a part that encodes alike.
  __device__ void copy_stored(const Place& at, const Source& target, const Place& to) const {
    if (!has_byte_scales()) return source_.copy_stored(at, target, to);
    for (int b = HalfWarp::member(); b < source_.bytes; b += HalfWarp::kSize)
      AnySource(target).value_byte(to, b) = value_byte(at, b);
    for (int b = HalfWarp::member(); b < source_.group_scales_.width; b += HalfWarp::kSize)
      AnySource(target).scale_byte(to, b) = scale_byte(at, b);
  }

 private:
  __device__ bool has_byte_scales() const { return source_.scale_type_ != ScaleType::fp32; }
  __device__ static uint32_t get(std::byte byte) { return static_cast<uint32_t>(byte); }

  __device__ std::byte& value_byte(const Place& at, int number) const {
    return at.values[source_.layout.offset_of(number)];
  }
  __device__ std::byte& scale_byte(const Place& at, int group) const {
    return at.group_scales[source_.group_scales_.layout.offset_of(group)];
  }

  __device__ float scale_of(uint32_t byte) const {
    return source_.scale_type_ == ScaleType::e8m0 ? from_e8m0(byte)
                                                  : unpack<Fp8E4M3>(Packed{{byte}})[0];
  }

  template <int kBytes>
  __device__ void put(const Place& at, int first, const Packed& packed) const {
#pragma unroll
    for (int b = 0; b < kBytes; ++b)
      value_byte(at, first + b) = static_cast<std::byte>(packed.words[b / 4] >> (b % 4 * 8));
  }

  __device__ void store_scaled(const Place& at, int column, const Octet& values,
                               float scale) const {
    const Octet scaled = Octet::of([&](int i) { return values[i] / scale; });
    if (source_.type != kE2M1) return source_.store<Types::stored>(at.values, column, scaled);
    Packed codes{};
#pragma unroll
    for (int i = 0; i < kOctet; ++i) codes.words[0] |= to_e2m1(scaled[i]) << (4 * i);
    put<kOctet / 2>(at, column / 2, codes);
  }

  const Source& source_;
};

// Reads by way of AnySource only with kAnyFormat.
template <bool kAnyFormat>
__device__ Octet read(const Source& source, const Source::Place& at, int column) {
  return kAnyFormat ? AnySource(source).read(at, column) : source.read(at, column);
}

}  // namespace latentops::cuda
