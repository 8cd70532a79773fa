// The integer product on vector units, for any number of tokens.
//
// A few vectors of a block are unpacked into registers, and every token passes by them. The fp32
// sums stay in L1. With one token this streams the weights, and with many it is a blocked product
// whose unpacking costs next to nothing. No unpacked weight is ever stored.
#pragma once

#include <algorithm>
#include <utility>

#include "weights/cpu/simd/dots.h"
#include "weights/cpu/simd/lookahead.h"

LATENTOPS_ISA_BEGIN

// Adds one part of a block to the fp32 sums at `to`. Every integer kernel does this alike.
template <Coding kCoding>
LATENTOPS_INLINE void add_scaled(Ints sum, const BlockScales<kCoding>& scales, int part,
                                 float x_scale, float x_sum, float* to) {
  Vec total = fma(__builtin_convertvector(sum, Vec), scales.scale[part] * x_scale, load(to));
  if constexpr (kCoding.has_minima) total = fma(scales.minimum, splat(x_sum), total);
  store(to, total);
}

// Prefetches a block of each panel that starts among these rows.
template <Coding kCoding, int kRows>
LATENTOPS_INLINE void prefetch_blocks(const Lookahead& ahead, unsigned first_row) {
  if (kRows < kPanelRows && first_row % kPanelRows != 0) return;
  LATENTOPS_UNROLLED
  for (unsigned row = 0; row < kRows; row += kPanelRows)
    prefetch<kCoding.most_block_bytes()>(ahead.in_panel((first_row + row) / kPanelRows), 0);
}

template <template <Coding> class DotFor, Coding kCoding>
struct IntegerProduct {
  using Dot = DotFor<kCoding>;
  static constexpr int kVectors = Dot::kVectors;
  static constexpr int kRows = kVectors * kLanes;

  Dot dot;
  BlockScales<kCoding> scales[kVectors];

  LATENTOPS_INLINE void unpack(weights::Scales kind, int v, BlockRows at) {
    LATENTOPS_UNROLLED
    for (int word = 0; word < weights::kBlockWords; ++word)
      dot.keep(v, word, load_codes<kCoding>(at, word));
    scales[v].read(kind, at);
  }

  template <int kCount>
  LATENTOPS_INLINE void add_tokens(const RoundedBlock* __restrict x, float* __restrict to) const {
    LATENTOPS_UNROLLED
    for (int part = 0; part < kCoding.parts; ++part) {
      Ints sums[kCount][kVectors];
      dot.add(x, part, sums);
      LATENTOPS_UNROLLED
      for (int t = 0; t < kCount; ++t) {
        const float x_scale = x[t].scale;
        const float x_sum = x[t].sum;
        LATENTOPS_UNROLLED
        for (int v = 0; v < kVectors; ++v)
          add_scaled(sums[t][v], scales[v], part, x_scale, x_sum,
                     to + t * weights::kSumsPitch + v * kLanes);
      }
    }
  }

  static void multiply_tile(const weights::StripJob& given) {
    const weights::StripJob job = given;  // The sums' stores cannot alias a copy.
    const unsigned rows = job.strip.count * kPanelRows;
    Lookahead ahead(job);
    for (int64_t block = 0; block < job.layout.blocks(); ++block, ahead.advance()) {
      ahead.wrap();
      for (unsigned row = 0; row < rows; row += kRows) {
        prefetch_blocks<kCoding, kRows>(ahead, row);
        IntegerProduct product;
        LATENTOPS_UNROLLED
        for (int v = 0; v < kVectors; ++v)
          product.unpack(job.format.scales, v, rows_of(job, block, row + v * kLanes));
        const RoundedBlock* x = static_cast<const RoundedBlock*>(job.x) + block * job.tokens;
        float* to = job.sums + row;
        int left = job.tokens;
        for (; left >= Dot::kTokens;
             left -= Dot::kTokens, x += Dot::kTokens, to += Dot::kTokens * weights::kSumsPitch)
          product.template add_tokens<Dot::kTokens>(x, to);
        for (; left > 0; --left, ++x, to += weights::kSumsPitch)
          product.template add_tokens<1>(x, to);
      }
    }
  }

  // One token by two panels. Each code is used as it is unpacked, and the sums stay in registers.
  // A vector of each panel goes at a time, so that each load instruction follows one stream.
  //
  // Even at the speed of memory each instruction counts. So in place of a Lookahead this has one
  // offset for all, and two spans: in the second, the prefetches have reached the next panels.
  static void multiply_token(const weights::StripJob& job) {
    static_assert(kVectors == 2);
    const weights::Scales kind = job.format.scales;
    const int64_t block_bytes = job.format.block_bytes();
    const int64_t header_bytes = job.format.header_bytes();
    const int64_t panel_bytes = job.layout.bytes();
    const int64_t distance = std::min(Lookahead::kDistance, panel_bytes);
    const std::byte* const panels[] = {job.strip.panels[0], job.strip.panels[1]};
    const auto* const x = static_cast<const RoundedBlock*>(job.x);
    Vec totals[kPanelRows / kLanes][kVectors] = {};
    int64_t block = 0;
    int64_t header = 0;
    int64_t at = 0;
    for (const bool is_second : {false, true}) {
      const weights::Strip& strip = is_second && job.next.count > 0 ? job.next : job.strip;
      const int64_t shift = is_second ? distance - panel_bytes : distance;
      const std::byte* const ahead[] = {bytes_after(strip.panels[0], shift),
                                        bytes_after(strip.panels[1], shift)};
      for (const int64_t end = is_second ? panel_bytes : panel_bytes - distance; at < end;
           at += block_bytes, ++block) {
        prefetch<kCoding.most_block_bytes(), Reuse::never>(ahead[0], at);
        prefetch<kCoding.most_block_bytes(), Reuse::never>(ahead[1], at);
        if (kCoding.has_header() && block % 8 == 0) {
          prefetch<kLineBytes, Reuse::never>(ahead[0], at + kCoding.most_block_bytes());
          prefetch<kLineBytes, Reuse::never>(ahead[1], at + kCoding.most_block_bytes());
          header = std::exchange(at, at + header_bytes);
        }
#pragma GCC unroll 2
        for (int i = 0; i < kPanelRows / kLanes; ++i) {
          IntegerProduct product;
          LATENTOPS_UNROLLED
          for (int v = 0; v < kVectors; ++v)
            product.unpack(kind, v, {panels[v] + header, panels[v] + at, i * kLanes});
          product.template add_tokens<1>(x + block, reinterpret_cast<float*>(totals[i]));
        }
      }
    }
    LATENTOPS_UNROLLED
    for (int row = 0; row < 2 * kPanelRows; row += kLanes)
      store(job.sums + row, totals[row % kPanelRows / kLanes][row / kPanelRows]);
  }

  static void multiply(const weights::StripJob& job) {
    job.tokens == 1 && job.strip.count == 2 ? multiply_token(job) : multiply_tile(job);
  }
};

template <template <Coding> class DotFor>
weights::MultiplyStrip pick_integer_product(const weights::Format& format) {
  return visit_coding<weights::MultiplyStrip>(
      format, []<Coding kCoding>() { return IntegerProduct<DotFor, kCoding>::multiply; });
}

LATENTOPS_ISA_END
