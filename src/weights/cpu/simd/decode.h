// Decodes blocks of any format, two columns at a time. A sink says what becomes of them.
#pragma once

#include "weights/cpu/simd/column_major.h"
#include "weights/cpu/simd/float_blocks.h"
#include "weights/cpu/simd/plain.h"

LATENTOPS_ISA_BEGIN

// Stores the matrix layer's operand: bf16 in a bf16 set, or else fp32.
struct StoringSink {
  static constexpr bool kTakesBf16 = kThisIsa != kBaseIsa;

  LATENTOPS_INLINE StoringSink(const weights::DecodeJob& job, int row)
      : to(job.to + row), pitch(job.pitch) {}

  template <int... kLane>
  LATENTOPS_INLINE static Words zip_halves(Shorts v,
                                           std::integer_sequence<int, kLane...> /*lanes*/) {
    return Words(shuffle<(kLane / 2 + kLane % 2 * kLanes)...>(v, v));
  }

  LATENTOPS_INLINE void put(Words pairs) {
    store(to, pairs);
    to += pitch;
  }

  LATENTOPS_INLINE void put(Two columns) {
    if constexpr (kTakesBf16)
      return put(
          zip_halves(Shorts(pack<Bf16>(columns)), std::make_integer_sequence<int, 2 * kLanes>{}));
    put(Words(columns.a));
    put(Words(columns.b));
  }

  float* to;
  int64_t pitch;
};

// Adds each row times its x to a vector of sums for each column.
struct AddingSink {
  static constexpr bool kTakesBf16 = false;

  LATENTOPS_INLINE AddingSink(const weights::DecodeJob& job, int row)
      : to(job.to), x(load(job.x + row)) {}

  LATENTOPS_INLINE void put(Two columns) {
    store(to, fma(columns.a, x, load(to)));
    store(to + kLanes, fma(columns.b, x, load(to + kLanes)));
    to += 2 * kLanes;
  }

  float* to;
  Vec x;
};

// Sums the lanes of each of AddingSink's vectors, and clears them.
inline void take_lane_sums(float* vectors, int64_t count, float* to) {
  for (int64_t i = 0; i < count; i += 4, vectors += 4 * kLanes) {
    store(to + i, sums(load(vectors), load(vectors + kLanes), load(vectors + 2 * kLanes),
                       load(vectors + 3 * kLanes)));
    std::memset(vectors, 0, 4 * kVectorBytes);
  }
}

template <class T>
struct FloatDecoder {
  static constexpr int64_t kBlockBytes = sizeof(T) * kPanelRows * kBlockColumns;

  template <class Sink>
  LATENTOPS_INLINE static void block(weights::Scales /*kind*/, BlockRows at, int64_t number,
                                     Sink& sink) {
    WidenedFp8 fp8;
    const float scale = sizeof(T) == 1 ? fp8_scale(at) : 1;
    if constexpr (sizeof(T) == 1) at = fp8.widen(at, number);
#pragma GCC unroll 4
    for (int pair = 0; pair < kBlockColumns / 2; ++pair) {
      if constexpr (sizeof(T) == 1) {
        const Two columns = load_column_pair<Bf16>(at, pair);
        sink.put(Two{columns.a * scale, columns.b * scale});
      } else if constexpr (Sink::kTakesBf16 && std::is_same_v<T, Bf16>) {
        sink.put(load_line(at, pair));
      } else {
        sink.put(load_column_pair<T>(at, pair));
      }
    }
  }
};

template <Coding kCoding>
struct CodeDecoder {
  static constexpr int64_t kBlockBytes = kCoding.most_block_bytes();

  LATENTOPS_INLINE static Vec value(Words signed_codes, int byte,
                                    const BlockScales<kCoding>& scales, int part) {
    const Vec code = __builtin_convertvector(Ints(signed_codes << (24 - 8 * byte)) >> 24, Vec);
    // With minima the product is exact, so it does not matter whether this is fused.
    return kCoding.has_minima ? fma(code, scales.scale[part], scales.minimum)
                              : code * scales.scale[part];
  }

  template <class Sink>
  LATENTOPS_INLINE static void block(weights::Scales kind, BlockRows at, int64_t /*number*/,
                                     Sink& sink) {
    BlockScales<kCoding> scales;
    scales.read(kind, at);
    LATENTOPS_UNROLLED
    for (int word = 0; word < weights::kBlockWords; ++word) {
      const auto codes = Words(Bytes(load_codes<kCoding>(at, word)) - uint8_t{kCoding.offset});
      const int part = word * kCoding.parts / weights::kBlockWords;
      sink.put(Two{value(codes, 0, scales, part), value(codes, 1, scales, part)});
      sink.put(Two{value(codes, 2, scales, part), value(codes, 3, scales, part)});
    }
  }
};

template <class Decoder, class Sink>
void decode_panel(const weights::DecodeJob& given) {
  const weights::DecodeJob job = given;  // The stores cannot alias a copy.
  for (int row = 0; row < job.rows; row += kLanes) {
    Sink sink(job, row);
    for (int64_t block = job.first_block; block < job.first_block + job.blocks; ++block) {
      const BlockRows at{job.panel + job.layout.header(block), job.panel + job.layout.block(block),
                         job.first_row + row};
      if (job.ahead != 0 && row == 0) prefetch<Decoder::kBlockBytes>(at.block, job.ahead);
      Decoder::block(job.format.scales, at, block, sink);
    }
  }
}

template <class Sink>
weights::DecodePanel pick_panel_decoder(const weights::Format& format) {
  if (format.is_column_major)
    return visit_float(format.floats, []<class T>(T) { return decode_column_major<T, Sink>; });
  if (format.is_plain)
    return visit_float(format.floats, []<class T>(T) { return decode_plain<T, Sink>; });
  if (!format.has_codes())
    return visit_floats(format, []<class T>(T) { return decode_panel<FloatDecoder<T>, Sink>; });
  return visit_coding<weights::DecodePanel>(
      format, []<Coding kCoding>() { return decode_panel<CodeDecoder<kCoding>, Sink>; });
}

LATENTOPS_ISA_END
