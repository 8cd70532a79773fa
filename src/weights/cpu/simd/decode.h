// Decodes blocks of any format into the matrix layer's operand: bf16 in a bf16 set, or else fp32.
#pragma once

#include "weights/cpu/simd/dots.h"

LATENTOPS_ISA_BEGIN

inline constexpr bool kDecodesToBf16 = kThisIsa != kBaseIsa;

template <int... kLane>
LATENTOPS_INLINE Shorts zip_halves(Shorts v, std::integer_sequence<int, kLane...> /*lanes*/) {
  return shuffle<(kLane / 2 + kLane % 2 * kLanes)...>(v, v);
}

// Stores two neighbouring columns, and moves on.
LATENTOPS_INLINE void put_column_pair(Two columns, int64_t pitch, float*& to) {
  if constexpr (kDecodesToBf16) {
    store(to, zip_halves(Shorts(pack<Bf16>(columns)), std::make_integer_sequence<int, 2 * kLanes>{}));
    to += pitch;
  } else {
    store(to, columns.a);
    store(to + pitch, columns.b);
    to += 2 * pitch;
  }
}

template <class T>
struct FloatDecoder {
  LATENTOPS_INLINE static Vec with_nan(Vec v) {
    return Vec(Words(v) & 0x7fffffff) == kFp8NanRead ? splat(NAN) : v;
  }

  LATENTOPS_INLINE static void block(weights::Scales /*kind*/, BlockRows at, int64_t pitch, float*& to) {
    const auto header = sizeof(T) == 1 ? load_as<weights::Fp8Header>(at.header) : weights::Fp8Header{};
    const Vec scale = splat(header.scale * 256);
#pragma GCC unroll 4
    for (int pair = 0; pair < kBlockColumns / 2; ++pair) {
      if constexpr (kDecodesToBf16 && std::is_same_v<T, Bf16>) {
        store(to, load_line(at, pair));
        to += pitch;
      } else {
        Two columns = load_column_pair<T>(at, pair);
        if (header.rows_with_nan != 0) [[unlikely]] columns = {with_nan(columns.a), with_nan(columns.b)};
        if constexpr (sizeof(T) == 1) columns = {columns.a * scale, columns.b * scale};
        put_column_pair(columns, pitch, to);
      }
    }
  }
};

template <Coding kCoding>
struct CodeDecoder {
  LATENTOPS_INLINE static Vec value(Words signed_codes, int byte, const BlockScales<kCoding>& scales, int part) {
    const Vec code = __builtin_convertvector(Ints(signed_codes << (24 - 8 * byte)) >> 24, Vec);
    // With minima the product is exact, so it does not matter whether this is fused.
    return kCoding.has_minima ? fma(code, scales.scale[part], scales.minimum) : code * scales.scale[part];
  }

  LATENTOPS_INLINE static void block(weights::Scales kind, BlockRows at, int64_t pitch, float*& to) {
    BlockScales<kCoding> scales;
    scales.read(kind, at);
    LATENTOPS_UNROLLED
    for (int word = 0; word < weights::kBlockWords; ++word) {
      const auto codes = Words(Bytes(load_codes<kCoding>(at, word)) - uint8_t{kCoding.offset});
      const int part = word * kCoding.parts / weights::kBlockWords;
      put_column_pair({value(codes, 0, scales, part), value(codes, 1, scales, part)}, pitch, to);
      put_column_pair({value(codes, 2, scales, part), value(codes, 3, scales, part)}, pitch, to);
    }
  }
};

template <class Decoder>
void decode_panel(const weights::DecodeJob& given) {
  const weights::DecodeJob job = given;  // The stores cannot alias a copy.
  for (int row = 0; row < job.rows; row += kLanes) {
    float* to = job.to + row;
    for (int64_t block = job.first_block; block < job.first_block + job.blocks; ++block) {
      Decoder::block(job.format.scales,
                     {job.panel + job.layout.header(block), job.panel + job.layout.block(block), job.first_row + row},
                     job.pitch, to);
    }
  }
}

inline weights::DecodePanel pick_panel_decoder(const weights::Format& format) {
  if (!format.has_codes())
    return visit_floats(format, []<class T>(T) { return decode_panel<FloatDecoder<T>>; });
  return visit_coding<weights::DecodePanel>(
      format, []<Coding kCoding>() { return decode_panel<CodeDecoder<kCoding>>; });
}

LATENTOPS_ISA_END
