// Reads one vector's rows of a block into registers. weights/formats.h has the layout.
#pragma once

#include <cmath>

#include "cpu/simd/byte_dots.h"
#include "weights/cpu/kernels.h"

LATENTOPS_ISA_BEGIN

using weights::Coding;
using weights::kBlockColumns;
using weights::kPanelRows;
using weights::kWordLineBytes;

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

// Columns 2 * pair and 2 * pair + 1, as a pair of bf16 in each lane.
//
// fp8 comes as a 256th of its value: its exponent and mantissa move under bf16's, and 112 is added
// to the exponent. That is wrong for the special codes. An exponent of 0 gives (1 + m / 8) 2^-15 in
// place of m / 8 * 2^-14, and NaN gives 1.875.
template <class T>
LATENTOPS_INLINE Words load_bf16_pairs(BlockRows at, int64_t pair) {
  if constexpr (std::is_same_v<T, Bf16>) return load_line(at, pair);
  const auto codes = Shorts(load_line(at, pair / 2)) << (pair % 2 == 0 ? 8 : 0);
  return Words((Shorts(SignedShorts(codes) >> 4) & 0x87f0) | 0x3800);
}

// The same in fp32.
template <class T>
LATENTOPS_INLINE Two load_column_pair(BlockRows at, int64_t pair) {
  if constexpr (std::is_same_v<T, Bf16> || std::is_same_v<T, Fp8E4M3>) {
    const Words both = load_bf16_pairs<T>(at, pair);
    return {Vec(both << 16), Vec(both & 0xffff0000)};
  } else {
    return {load_entries<T>(at.block, 2 * pair * kPanelRows + at.row),
            load_entries<T>(at.block, (2 * pair + 1) * kPanelRows + at.row)};
  }
}

// What makes up for that 256th.
LATENTOPS_INLINE float fp8_scale(BlockRows at) {
  return load_as<weights::Fp8Header>(at.header).scale * 256;
}

// `number` is the block's.
LATENTOPS_INLINE bool has_special_codes(BlockRows at, int64_t number) {
  return (load_as<weights::Fp8Header>(at.header).special_blocks >> (number & 3) & 1) != 0;
}

// One vector's rows of a block of fp8, as a block of bf16 in which the special codes are right too.
class WidenedFp8 {
 public:
  LATENTOPS_INLINE BlockRows widen(BlockRows at, int64_t number) {
    if (has_special_codes(at, number)) [[unlikely]] {
      widen_specials(at);
    } else {
#pragma GCC unroll 16
      for (int pair = 0; pair < kBlockColumns / 2; ++pair)
        store(lines_[pair], load_bf16_pairs<Fp8E4M3>(at, pair));
    }
    return {at.header, lines_[0], 0};
  }

 private:
  // Where the exponent is 0, twice the
  // number less 2^-14 is both right and smaller, and elsewhere it is no smaller.
  LATENTOPS_INLINE static Words mended(Vec read) {
    const auto size = Vec(Words(read) & 0x7fffffff);
    const Vec right =
        size == 1.875F ? splat(NAN) : at_most(size, fma(size, splat(2), splat(-0x1p-14F)));
    return Words(right) | (Words(read) & 0x80000000);
  }

  [[gnu::noinline]] void widen_specials(BlockRows at) {
#pragma GCC unroll 2
    for (int pair = 0; pair < kBlockColumns / 2; ++pair) {
      const Two read = load_column_pair<Fp8E4M3>(at, pair);
      store(lines_[pair], mended(read.a) >> 16 | mended(read.b));
    }
  }

  alignas(kLineBytes) std::byte lines_[kBlockColumns / 2][kWordLineBytes];
};

// Calls visitor(T{}) for the type of a float format.
template <class Visitor>
auto visit_floats(const weights::Format& format, Visitor visitor) {
  return format.floats == DType::fp8_e4m3fn ? visitor(Fp8E4M3{})
                                            : visit_float(format.floats, visitor);
}

// Says where to prefetch. It runs a fixed distance ahead of the block that is being read, and at
// the end of a strip goes on into the next, which the hardware could not guess.
class Lookahead {
 public:
  explicit Lookahead(const weights::StripJob& job)
      : strip_(&job.strip),
        next_(job.next.count >= job.strip.count ? &job.next : &job.strip),
        panel_bytes_(job.layout.bytes()),
        step_(job.layout.mean_block_bytes()),
        offset_(kDistance < panel_bytes_ ? kDistance : panel_bytes_) {}

  // Call it before each block.
  LATENTOPS_INLINE void wrap() {
    if (offset_ < panel_bytes_) [[likely]]
      return;
    offset_ -= panel_bytes_;
    strip_ = next_;
  }
  LATENTOPS_INLINE void advance() { offset_ += step_; }
  LATENTOPS_INLINE const std::byte* in_panel(unsigned number) const {
    return bytes_after(strip_->panels[number], offset_);
  }

 private:
  static constexpr int64_t kDistance = 4096;

  const weights::Strip* strip_;
  const weights::Strip* next_;
  int64_t panel_bytes_;
  int64_t step_;
  int64_t offset_;
};

LATENTOPS_ISA_END
