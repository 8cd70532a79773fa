// A block of scores: 16 heads of one query, against 32 keys.
#pragma once

#include <type_traits>

#include "attention/attention.h"
#include "rows/cuda/any_source.h"

namespace latentops::cuda {

// The heads that a team of warps scores together: the rows of one tensor-core product.
inline constexpr int kTeamHeads = 16;
inline constexpr int kBlockKeys = kLanes;

// The segments of a Scoring.
struct Operands {
  explicit Operands(const Scoring& scoring)
      : heads(static_cast<int>(scoring.heads)),
        queries{Rows(scoring.queries[0]), Rows(scoring.queries[1])},
        keys{{Source(scoring.keys[0]), Source(scoring.keys[1])},
             {Source(scoring.extra_keys[0]), Source(scoring.extra_keys[1])}} {}

  // Zeros past the last head.
  __device__ Octet query(int segment, int64_t token, int head, int column) const {
    const Rows& rows = queries[segment];
    return head < heads && column < rows.width ? rows.load(rows.layout.row(0, token, head), column)
                                               : Octet{};
  }

  int heads;
  Rows queries[2];  // NOLINT(modernize-use-default-member-init): they come from an argument
  Source keys[kMaxCaches][2];  // NOLINT(modernize-use-default-member-init)
};

// Products in fp32 with no tensor core, for any types and widths. It takes a block of four warps.
struct PlainBlock {
  static constexpr int kWarps = 4;
  static constexpr int kThreads = kWarps * kLanes;
  static constexpr int kHeadsOfWarp = kTeamHeads / kWarps;
  static constexpr int kDepth = 128;  // at a time

  struct Shared {
    float keys[kBlockKeys][kDepth + 4];  // The padding spreads eight rows over all the banks.
    float queries[kTeamHeads][kDepth];
  };

  // Of the lane's key, and the warp's heads. A negative slot reads zeros.
  float products[kHeadsOfWarp] = {};

  template <bool kAnyFormat = false>
  __device__ PlainBlock(const Operands& operands, int64_t token, int first_head, int cache,
                        int64_t slot, Shared& shared,
                        std::bool_constant<kAnyFormat> /*formats*/ = {}) {
#pragma unroll 1
    for (int segment = 0; segment < 2; ++segment) {
      const Source& keys = operands.keys[cache][segment];
      if (keys.width == 0) continue;
      const Source::Place place = slot < 0 ? Source::Place{} : keys.place(slot);
      for (int first = 0; first < keys.width; first += kDepth) {
        const int depth = min(kDepth, keys.width - first);
        __syncthreads();
#pragma unroll 1
        for (int column = kOctet * warp(); column < depth; column += kOctet * kWarps)
          store_floats(&shared.keys[lane()][column],
                       slot < 0 ? Octet{} : read<kAnyFormat>(keys, place, first + column));
        constexpr int kSharers = kThreads / kTeamHeads;
        const int head = thread() / kSharers;
#pragma unroll 1
        for (int column = thread() % kSharers * kOctet; column < depth; column += kSharers * kOctet)
          store_floats(&shared.queries[head][column],
                       operands.query(segment, token, first_head + head, first + column));
        __syncthreads();
        add_products(shared, depth);
      }
    }
  }

 private:
  __device__ void add_products(const Shared& shared, int depth) {
    float sums[kHeadsOfWarp] = {};
    for (int column = 0; column < depth; column += kOctet) {
      const Octet key = load_floats(&shared.keys[lane()][column]);
#pragma unroll
      for (int h = 0; h < kHeadsOfWarp; ++h) {
        const Octet query = load_floats(&shared.queries[kHeadsOfWarp * warp() + h][column]);
#pragma unroll
        for (int i = 0; i < kOctet; ++i) sums[h] = fmaf(query[i], key[i], sums[h]);
      }
    }
#pragma unroll
    for (int h = 0; h < kHeadsOfWarp; ++h) products[h] += sums[h];
  }
};

}  // namespace latentops::cuda
