// Reads one vector's rows of a block of codes. weights/formats.h has the layout.
#pragma once

#include "cpu/simd/byte_dots.h"
#include "weights/cpu/kernels.h"

LATENTOPS_ISA_BEGIN

using weights::Coding;
using weights::kBlockColumns;
using weights::kPanelRows;
using weights::kWordLineBytes;
using weights::RoundedBlock;

// Calls visitor.template operator()<kCoding>(). Formats that differ only in the type of their
// scales share a coding, and so their kernels.
template <class Result, size_t kNumber = 0, class Visitor>
Result visit_coding(const weights::Format& format, Visitor visitor) {
  if constexpr (kNumber < weights::kFormats.size()) {
    constexpr weights::Format kCandidate = weights::kFormats[kNumber];
    if constexpr (kCandidate.has_codes()) {
      if (format.coding() == kCandidate.coding())
        return visitor.template operator()<kCandidate.coding()>();
    }
    return visit_coding<Result, kNumber + 1>(format, visitor);
  } else {
    no_kernel_for(format.name);
  }
}

// One block of a panel, from this row on.
struct BlockRows {
  const std::byte* header;
  const std::byte* block;
  int64_t row;
};

LATENTOPS_INLINE BlockRows rows_of(const weights::StripJob& job, int64_t block, unsigned row) {
  const std::byte* const panel = job.strip.panels[row / kPanelRows];
  return {panel + job.layout.header(block), panel + job.layout.block(block),
          kLanes == kPanelRows ? 0 : row % kPanelRows};
}

// Entries of an array of T, which may have any alignment.
template <class T>
LATENTOPS_INLINE Vec load_entries(const std::byte* array, int64_t first) {
  const std::byte* const from = array + first * int64_t{sizeof(T)};
  if constexpr (std::is_same_v<T, float>) {
    return load_as<Vec>(from);
  } else if constexpr (std::is_same_v<T, int8_t>) {
    return __builtin_convertvector(widen_bytes(from), Vec);
  } else {
    return load(reinterpret_cast<const T*>(from));
  }
}

template <Coding kCoding>
struct BlockScales {
  Vec scale[kCoding.parts];
  Vec minimum;  // negated; unset unless the coding has minima

  LATENTOPS_INLINE void read(weights::Scales kind, BlockRows at) {
    const std::byte* const arrays = at.block + kCoding.bits * kWordLineBytes;
    if constexpr (kCoding.has_minima) {
      scale[0] = load_entries<Fp16>(at.header, at.row) * load_entries<int8_t>(arrays, at.row);
      minimum = -(load_entries<Fp16>(at.header, kPanelRows + at.row) *
                  load_entries<int8_t>(arrays, kPanelRows + at.row));
    } else if constexpr (kCoding.parts == 2) {
      const Vec shared = load_entries<Fp16>(at.header, at.row);
      scale[0] = shared * load_entries<int8_t>(arrays, at.row);
      scale[1] = shared * load_entries<int8_t>(arrays, kPanelRows + at.row);
    } else if constexpr (kCoding.is_e2m1) {
      // 2^(e - 128), which is subnormal for e = 0 and 1.
      const Ints e = widen_bytes(arrays + at.row) & 0xff;
      scale[0] = Vec(e > 1 ? (e - 1) << 23 : (e + 1) << 21);
    } else if (kCoding.bits != 4 || kind == weights::Scales::fp16) {
      scale[0] = load_entries<Fp16>(arrays, at.row);
    } else {
      scale[0] = kind == weights::Scales::bf16 ? load_entries<Bf16>(arrays, at.row)
                                               : load_entries<float>(arrays, at.row);
    }
  }
};

LATENTOPS_INLINE Words load_line(BlockRows at, int64_t number) {
  return load_as<Words>(at.block + number * kWordLineBytes + at.row * 4);
}

// Four unsigned codes in each lane. Bits that a shift moves into another byte are masked off.
template <Coding kCoding>
LATENTOPS_INLINE Words load_codes(BlockRows at, int word) {
  if constexpr (kCoding.bits == 8) return load_line(at, word);
  const Words nibbles = load_line(at, word % 4) >> (word / 4 * 4) & 0x0f0f0f0f;
  if constexpr (kCoding.is_e2m1) return look_up_bytes(weights::kE2m1Codes, nibbles);
  if constexpr (kCoding.bits == 4) return nibbles;
  const Words tops = load_line(at, kCoding.bits == 5 ? 4 : 4 + word / 4);
  const int from = kCoding.bits == 5 ? word : word % 4 * 2;
  const Words moved = from < 4 ? tops << (4 - from) : tops >> (from - 4);
  return nibbles | (moved & (kCoding.bits == 5 ? 0x10101010 : 0x30303030));
}

LATENTOPS_ISA_END
