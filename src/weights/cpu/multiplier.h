// The product of a tile of tokens with a strip of weights, which linear and moe are made of.
#pragma once

#include "core/arena.h"
#include "core/interrupt.h"
#include "cpu/gemm.h"
#include "weights/cpu/kernels.h"
#include "weights/cpu/tiling.h"
#include "weights/matrix.h"

namespace latentops::weights {

// The most tokens that are multiplied at once. Their sums stay in L1.
inline constexpr int kMostRoundedTokens = 64;
inline constexpr int kMostTileTokens = 96;
// Up to this K, twice as many tokens' x still stays in L2, and weights are decoded half as often.
inline constexpr int64_t kMostNarrowColumns = 1024;
inline constexpr int kMostNarrowTileTokens = 2 * kMostTileTokens;

// Some tokens' x, in the form that their kernel reads.
struct TokenTile {
  std::byte* data = nullptr;  // size * Product::token_bytes()
  int size = 0;
  // All the tokens that meet these weights. This alone decides the kernel, so that bits do not
  // depend on how the tokens are cut into tiles.
  int64_t batch = 0;
  // If it is not 0, `data` is x itself, with tokens so many bytes apart; see
  // Product::reads_in_place.
  int64_t stride = 0;
  // What the store will read and write. The blocked product prefetches it as it computes.
  std::span<const Patch> upcoming{};
};

// Adds the panels that hold these rows. Returns the first row's column in the strip's sums.
int append_panels(Strip& strip, const Matrices& matrices, int64_t expert, int64_t first_row,
                  int64_t rows);
// Repeats the last panel if need be, as kernels take them in pairs.
void make_even(Strip& strip);

// One of the `strips` of a matrix's rows from first_row on, and where its results go.
struct PlacedStrip : Strip {
  void place(const Matrices& matrices, int64_t expert, int64_t first_row, const Strips& strips,
             int64_t number, int tokens);
  // For sums that were made without the panels' addresses: one run, of at most kStripRows.
  void place(int64_t first_row, int64_t rows);

  struct Run : Strips::Run {
    int column;  // in the sums
  };
  std::span<const Run> runs() const { return std::span(runs_).first(run_count_); }

 private:
  std::array<Run, 4> runs_;
  size_t run_count_ = 0;
};

// How one call multiplies by one weight. There are three ways:
//
//   integer   codes, by x that is rounded to int8
//   stream    floats, by a few tokens
//   blocked   anything else: a piece of the weights is decoded into L1, for the matrix layer
class Product {
 public:
  Product(const PackedWeight& weight, Activations activations, DType x_type,
          const cpu::Level& level);

  const Matrices& matrices() const { return matrices_; }
  const Kernels& kernels() const { return kernels_; }
  bool is_integer() const { return rounds_ && matrices_.format.has_codes(); }
  // Whether so many tokens are for Kernels::stream_band, in place of a Multiplier.
  bool streams_bands(int64_t batch) const {
    return matrices_.format.is_column_major && streams(batch);
  }
  int most_tile_tokens() const {
    if (is_integer()) return kMostRoundedTokens;
    return matrices_.columns <= kMostNarrowColumns ? kMostNarrowTileTokens : kMostTileTokens;
  }

  // These two hold for every instruction set.
  int64_t token_bytes() const;
  int64_t tiles_bytes(int64_t tokens) const {
    return tokens * token_bytes() + kRoundedSlack * int64_t{sizeof(RoundedBlock)};
  }

  // Whether a call's tiles can be x itself.
  bool reads_in_place(const Tensor& x, int64_t batch) const;
  // Sets blocks of a token from fp32 values, which it may overwrite.
  void write_blocks(const TokenTile& tile, int token, int64_t first_block, int64_t blocks,
                    float* values) const;
  // Sets the whole token from a row of x.
  void write_token(const TokenTile& tile, int token, const Tensor& x, const std::byte* row) const;
  // For an integer product, this is cheaper than rounding the token again.
  void copy_rounded(const TokenTile& from, int from_token, const TokenTile& to, int to_token) const;
  // Writes a strip's sums, which it may overwrite, to rows of `out` from first_token on.
  void store(const PlacedStrip& strip, float* sums, int tokens, const Epilogue& epilogue,
             const Tensor& out, int64_t first_token) const;

 private:
  friend class Multiplier;

  bool streams(int64_t batch) const { return batch <= most_streamed_; }
  DType operand(int64_t batch) const {
    return streams(batch) && !streams_in_bf16_ ? DType::fp32 : gemm_.operand;
  }
  const Kernels& kernels_for(DType operand) const;
  // As write_blocks, for an integer product.
  void round_into(const TokenTile& tile, int token, int64_t first_block, int64_t blocks,
                  const float* values) const;

  Matrices matrices_;
  bool rounds_;
  const cpu::Level& level_;
  const Kernels& kernels_;
  const cpu::gemm::Kernel& gemm_;
  bool streams_in_bf16_ = false;
  int most_streamed_ = 0;  // tokens
};

// One thread's buffers.
class Multiplier {
 public:
  Multiplier(const Product& product, int most_tokens, Arena& arena);

  // The result is fp32 [the tile's size][kSumsPitch], and lasts until the next call. `next` is the
  // strip to prefetch, or empty.
  float* multiply(const Strip& strip, const Strip& next, const TokenTile& tile);

  // Throws Interrupted at Ctrl-C.
  void check(const InterruptCheck& interrupt) const {
    if (interrupt()) setup_.renew();
  }

 private:
  MultiplyStrip integer_kernel(int tokens) const;
  void multiply_into(const Strip& strip, const Strip& next, const TokenTile& tile, float* sums);
  void multiply_blocked(const Strip& strip, const Strip& next, const TokenTile& tile);
  void decode(const Strip& strip, int first_row, int64_t first_block, int64_t blocks) const;
  void list_next_piece(const Strip& strip, int first_row, int64_t first_block, int64_t blocks);
  void list_ranges(const std::byte* first, int64_t count, int64_t pitch, int64_t bytes);
  void list_upcoming(const TokenTile& tile, int64_t piece, int64_t pieces);
  void list_plain_piece(const Strip& strip, int first_row, int64_t first_block, int64_t blocks);

  const Product& product_;
  float* sums_;
  MultiplyStrip kernel_ = nullptr;  // the last one chosen,
  int kernel_tokens_ = 0;           // for so many tokens
  // Only the blocked product has these.
  float* decoded_ = nullptr;
  float* panel_sums_ = nullptr;
  cpu::PrefetchList ahead_;
  cpu::gemm::ThreadSetup setup_;
};

}  // namespace latentops::weights
