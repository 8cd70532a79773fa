// The ways to multiply a block's codes by some tokens' rounded x, one for each kind of instruction.
//
// A dot keeps the codes of kVectors vectors of rows, and takes up to kTokens tokens at once, which
// together about fill the registers. add() gives the exact sums of (code - offset) * x over one
// part of the block.
#pragma once

#include <bit>

#include "weights/cpu/simd/blocks.h"

LATENTOPS_ISA_BEGIN

// Four codes of x, in every lane.
LATENTOPS_INLINE Words splat_word(const RoundedBlock& x, int word) {
  return Words{} + load_as<uint32_t>(&x.codes[sizeof(uint32_t) * word]);
}

template <Coding kCoding>
LATENTOPS_INLINE Ints correction_of(const RoundedBlock& x, int part) {
  return kCoding.offset == 0 ? Ints{} : Ints{} + x.corrections[part];
}

// Without a dot instruction, pairs of products are summed in 16 bits for as many words as cannot
// overflow, and then widened. 8-bit codes could overflow at once, so their nibbles go separately.
template <Coding kCoding>
struct PairDot {
  static constexpr int kVectors = 2;
  static constexpr int kTokens = 2;
  static constexpr int kPlanes = kCoding.bits == 8 ? 2 : 1;
  static constexpr int kPartWords = weights::kBlockWords / kCoding.parts;
  static constexpr int kRun = std::bit_floor<unsigned>(
      INT16_MAX / (2 * 127 * (kPlanes == 2 ? 15 : kCoding.largest_code())));

  Words codes[kPlanes][kVectors][weights::kBlockWords];

  LATENTOPS_INLINE void keep(int v, int word, Words given) {
    codes[0][v][word] = kPlanes == 2 ? given & 0x0f0f0f0f : given;
    if constexpr (kPlanes == 2) codes[1][v][word] = given >> 4 & 0x0f0f0f0f;
  }

  template <int kCount>
  LATENTOPS_INLINE void add(const RoundedBlock* x, int part, Ints (&sums)[kCount][kVectors]) const {
    LATENTOPS_UNROLLED
    for (int run = 0; run < kPlanes * kPartWords / kRun; ++run) {
      const int plane = run * kRun / kPartWords;
      const int first = part * kPartWords + run * kRun % kPartWords;
      SignedShorts pairs[kCount][kVectors] = {};
      LATENTOPS_UNROLLED
      for (int word = first; word < first + kRun; ++word) {
        LATENTOPS_UNROLLED
        for (int i = 0; i < kCount * kVectors; ++i) {
          SignedShorts& sum = pairs[i / kVectors][i % kVectors];
          // Left free, a compiler makes a tree of these additions, and spills its branches.
          sum = in_register(sum + multiply_pairs(codes[plane][i % kVectors][word],
                                                 splat_word(x[i / kVectors], word)));
        }
      }
      LATENTOPS_UNROLLED
      for (int i = 0; i < kCount * kVectors; ++i) {
        Ints& sum = sums[i / kVectors][i % kVectors];
        const SignedShorts more = pairs[i / kVectors][i % kVectors];
        sum = (run == 0 ? correction_of<kCoding>(x[i / kVectors], part) : sum) +
              (plane == 0 ? add_pairs<1>(more) : add_pairs<16>(more));
      }
    }
  }
};

#if LATENTOPS_VECTOR_BYTES > 16
template <Coding kCoding>
struct VnniDot {
  static constexpr int kVectors = 2;
  static constexpr int kTokens = 4;
  static constexpr int kPartWords = weights::kBlockWords / kCoding.parts;

  Words codes[kVectors][weights::kBlockWords];

  LATENTOPS_INLINE void keep(int v, int word, Words given) { codes[v][word] = given; }

  template <int kCount>
  LATENTOPS_INLINE void add(const RoundedBlock* x, int part, Ints (&sums)[kCount][kVectors]) const {
    LATENTOPS_UNROLLED
    for (int step = 0; step < kPartWords; ++step) {
      const int word = part * kPartWords + step;
      LATENTOPS_UNROLLED
      for (int i = 0; i < kCount * kVectors; ++i) {
        const RoundedBlock& token = x[i / kVectors];
        Ints& sum = sums[i / kVectors][i % kVectors];
        sum = vpdpbusd(codes[i % kVectors][word], splat_word(token, word),
                       step == 0 ? correction_of<kCoding>(token, part) : sum);
      }
    }
  }
};
#elif defined(LATENTOPS_ISA_NEON)
// Arm's dots take signed bytes. Codes below 128 serve as they are, and 8-bit ones lose their
// offset.
template <Coding kCoding>
LATENTOPS_INLINE Words as_signed(Words codes) {
  return kCoding.bits == 8 ? codes ^ 0x80808080 : codes;
}

template <Coding kCoding>
LATENTOPS_INLINE Ints signed_correction_of(const RoundedBlock& x, int part) {
  return kCoding.bits == 8 ? Ints{} : correction_of<kCoding>(x, part);
}

template <Coding kCoding>
struct SignedDot {
  static constexpr int kVectors = 2;
  static constexpr int kTokens = 4;
  static constexpr int kPartHalves = 2 / kCoding.parts;

  Words codes[kVectors][weights::kBlockWords];

  LATENTOPS_INLINE void keep(int v, int word, Words given) {
    codes[v][word] = as_signed<kCoding>(given);
  }

  template <int kCount>
  LATENTOPS_INLINE void add(const RoundedBlock* x, int part, Ints (&sums)[kCount][kVectors]) const {
    LATENTOPS_UNROLLED
    for (int step = 0; step < kPartHalves; ++step) {
      const int half = part * kPartHalves + step;
      LATENTOPS_UNROLLED
      for (int i = 0; i < kCount * kVectors; ++i) {
        const RoundedBlock& token = x[i / kVectors];
        const auto sixteen = load_as<Words>(&token.codes[16 * half]);
        const Words* const words = &codes[i % kVectors][4 * half];
        Ints& sum = sums[i / kVectors][i % kVectors];
        if (step == 0) sum = signed_correction_of<kCoding>(token, part);
        sum = sdot<1>(words[1], sixteen, sdot<0>(words[0], sixteen, sum));
        sum = sdot<3>(words[3], sixteen, sdot<2>(words[2], sixteen, sum));
      }
    }
  }
};

// SMMLA multiplies two tokens by two rows, over two words.
template <Coding kCoding>
struct MatrixDot {
  static constexpr int kVectors = 2;
  static constexpr int kTokens = 4;
  static constexpr int kPartHalves = 2 / kCoding.parts;

  // Entry 2i has words 2i and 2i + 1 of rows 0 and 1, and entry 2i + 1 those of rows 2 and 3.
  Words codes[kVectors][weights::kBlockWords];

  LATENTOPS_INLINE void keep(int v, int word, Words given) {
    codes[v][word] = as_signed<kCoding>(given);
    if (word % 2 == 0) return;
    const Words before = codes[v][word - 1];
    codes[v][word - 1] = shuffle<0, 4, 1, 5>(before, codes[v][word]);
    codes[v][word] = shuffle<2, 6, 3, 7>(before, codes[v][word]);
  }

  template <int kCount>
  LATENTOPS_INLINE void add(const RoundedBlock* x, int part, Ints (&sums)[kCount][kVectors]) const {
    LATENTOPS_UNROLLED
    for (int first = 0; first < kCount; first += 2) {
      const int second = first + 1 < kCount ? first + 1 : first;
      Ints squares[kVectors][2];
      squares[0][0] = shuffle<0, 1, 4, 5>(signed_correction_of<kCoding>(x[first], part),
                                          signed_correction_of<kCoding>(x[second], part));
      squares[0][1] = squares[1][0] = squares[1][1] = squares[0][0];
      LATENTOPS_UNROLLED
      for (int half = part * kPartHalves; half < (part + 1) * kPartHalves; ++half) {
        const auto a = load_as<Words>(&x[first].codes[16 * half]);
        const auto b = load_as<Words>(&x[second].codes[16 * half]);
        const Words tokens[] = {shuffle<0, 1, 4, 5>(a, b), shuffle<2, 3, 6, 7>(a, b)};
        LATENTOPS_UNROLLED
        for (int i = 0; i < 4 * kVectors; ++i) {
          Ints& square = squares[i / 4][i % 2];
          square = smmla(tokens[i % 4 / 2], codes[i / 4][4 * half + i % 4], square);
        }
      }
      LATENTOPS_UNROLLED
      for (int v = 0; v < kVectors; ++v) {
        sums[first][v] = shuffle<0, 1, 4, 5>(squares[v][0], squares[v][1]);
        sums[second][v] = shuffle<2, 3, 6, 7>(squares[v][0], squares[v][1]);
      }
    }
  }
};
#endif

LATENTOPS_ISA_END
