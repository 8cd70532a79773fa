// The kernel for AMX. One instruction multiplies a left tile of 16 rows by 32 k with a right tile
// of 16 pairs of k by 16 columns. So only the right operand has to be packed:
//
//   gemm_nt   A is the left operand, and is read where it lies. B is packed as for the bf16 dot.
//   gemm_tn   computes C^T = B^T A. Then A is the right operand, whose rows need only be
//             interleaved. The much smaller B is transposed instead.
#pragma once

#include <algorithm>

#include "cpu/gemm.h"
#include "cpu/gemm/amx/tiles.h"
#include "cpu/simd/transpose.h"

LATENTOPS_ISA_BEGIN

inline constexpr int kTileDepth = kTileRowBytes / sizeof(Bf16);

// All eight tiles are full-sized. Operands are padded instead, as configuring is slow.
inline void configure_tiles() {
  TileConfig config;
  std::fill_n(config.row_bytes.begin(), 8, kTileRowBytes);
  std::fill_n(config.rows.begin(), 8, kTileRows);
  tile_configure(&config);
}

// The operating system then need not save 8 KiB of tiles at each switch of threads.
inline void release_tiles() { tile_release(); }

enum class Side : uint8_t { left, right };

// The micro-kernel: kDown by kAcross tiles of sums, each 1 or 2. Sums (i, j) are tile 2 * i + j,
// the left operands are tiles 4 and 5, and the right ones 6 and 7.
template <int kDown, int kAcross>
struct TileBlock {
  static constexpr bool kIsTall = kDown == 2;
  static constexpr bool kIsWide = kAcross == 2;

  float* c;
  int64_t pitch;  // of c, in values

  LATENTOPS_INLINE static void zero() {
    tile_zero<0>();
    if constexpr (kIsWide) tile_zero<1>();
    if constexpr (kIsTall) tile_zero<2>();
    if constexpr (kIsTall && kIsWide) tile_zero<3>();
  }

  LATENTOPS_INLINE void load() const {
    const int64_t stride = pitch * gemm::kWordBytes;
    tile_load<0>(c, stride);
    if constexpr (kIsWide) tile_load<1>(c + kLanes, stride);
    if constexpr (kIsTall) tile_load<2>(c + kTileRows * pitch, stride);
    if constexpr (kIsTall && kIsWide) tile_load<3>(c + kTileRows * pitch + kLanes, stride);
  }

  LATENTOPS_INLINE void store() const {
    const int64_t stride = pitch * gemm::kWordBytes;
    tile_store<0>(c, stride);
    if constexpr (kIsWide) tile_store<1>(c + kLanes, stride);
    if constexpr (kIsTall) tile_store<2>(c + kTileRows * pitch, stride);
    if constexpr (kIsTall && kIsWide) tile_store<3>(c + kTileRows * pitch + kLanes, stride);
  }

  // Adds `steps` of 32 k. Each tile is loaded just before its first use, so that the unit starts
  // while the later loads are still in flight.
  template <Side kSideOfA>
  LATENTOPS_INLINE static void multiply(const gemm::Strided (&left)[kDown], gemm::Strided right,
                                        int64_t steps, PrefetchList& ahead) {
    // A panel of 32 is usually one of several, whose A is in L2 and would push B out of L1.
    constexpr bool kStreamsLeft = kSideOfA == Side::left && kIsWide;
    constexpr bool kStreamsRight = kSideOfA == Side::right && kIsTall;
    // With a panel of 16 the product is bound by memory, and prefetches about what it uses up.
    constexpr int kPieces = kIsTall && kIsWide ? 1 : kSideOfA == Side::left ? 2 : 3;
    for (int64_t step = 0; step < steps; ++step) {
      const std::byte* const columns = right.data + step * kTileRows * right.stride;
      tile_load<4, kStreamsLeft>(left[0].data + step * kTileRowBytes, left[0].stride);
      tile_load<6, kStreamsRight>(columns, right.stride);
      tile_dot<0, 4, 6>();
      ahead.ask_for_a_piece();
      if constexpr (kIsWide) {
        tile_load<7, kStreamsRight>(columns + kTileRowBytes, right.stride);
        tile_dot<1, 4, 7>();
      }
      if constexpr (kIsTall) {
        tile_load<5, kStreamsLeft>(left[1].data + step * kTileRowBytes, left[1].stride);
        tile_dot<2, 5, 6>();
        if constexpr (kIsWide) tile_dot<3, 5, 7>();
      }
      for (int piece = 1; piece < kPieces; ++piece) ahead.ask_for_a_piece();
    }
  }
};

// A tile load needs evenly spaced rows. 16 rows that are not, as at the end of a short page or in
// sparse attention, are copied first.
class LeftRows {
 public:
  static constexpr int64_t kMostDepth = 512;

  // Values [first_k, first_k + depth) of the 16 rows from `first` on.
  gemm::Strided of(const gemm::Rows& a, int first, int64_t first_k, int64_t depth) {
    const auto address = [&](int r) { return reinterpret_cast<intptr_t>(a.list[first + r]); };
    const intptr_t stride = address(1) - address(0);
    intptr_t uneven = 0;
    for (int r = 2; r < kTileRows; ++r) uneven |= address(r) - address(r - 1) - stride;
    const int64_t offset = first_k * int64_t{sizeof(Bf16)};
    if (uneven == 0) return {a.row(first) + offset, stride};
    for (int r = 0; r < kTileRows; ++r) {
      const std::byte* const from = a.row(first + r) + offset;
      for (int64_t at = 0; at < depth * int64_t{sizeof(Bf16)}; at += kVectorBytes)
        store(copies_[r] + at, load_as<Packed>(from + at));
    }
    return {copies_[0], sizeof copies_[0]};
  }

 private:
  alignas(kLineBytes) std::byte copies_[kTileRows][kMostDepth * sizeof(Bf16) + kLineBytes];
};

template <int kDown, int kAcross>
void amx_nt_block(const gemm::NtJob& job, int first, PrefetchList& ahead) {
  const TileBlock<kDown, kAcross> block{job.c.row(first), job.c.width};
  job.adds ? block.load() : block.zero();
  LeftRows rows[kDown];
  const int64_t k = round_up(job.k, kTileDepth);
  for (int64_t at = 0; at < k; at += LeftRows::kMostDepth) {
    const int64_t depth = std::min(k - at, LeftRows::kMostDepth);
    gemm::Strided left[kDown];
    for (int i = 0; i < kDown; ++i) left[i] = rows[i].of(job.a, first + i * kTileRows, at, depth);
    const gemm::Strided right{reinterpret_cast<const std::byte*>(job.b + at / 2 * job.c.width),
                              job.c.width * gemm::kWordBytes};
    block.template multiply<Side::left>(left, right, depth / kTileDepth, ahead);
  }
  block.store();
}

// Rescales row n of C^T. Once a softmax has met its largest score, nearly every factor is 1.
inline void rescale_rows(const gemm::TnJob& job) {
  for (int n = 0; n < job.n.count; ++n) {
    if (job.beta[n] == 1) continue;
    float* const c = job.c.data + n * job.c.pitch + job.first_m;
    const Vec beta = splat(job.beta[n]);
    for (int64_t at = 0; at < job.m; at += kLanes) store(c + at, load(c + at) * beta);
  }
}

template <class Operand, int kTiles>
struct AmxProducts {
  static void nt(const gemm::NtJob& job, PrefetchList& ahead) {
    int first = 0;
    for (; first + kTileRows < job.m; first += 2 * kTileRows)
      amx_nt_block<2, kTiles>(job, first, ahead);
    if (first < job.m) amx_nt_block<1, kTiles>(job, first, ahead);
  }

  template <int kAcross>
  LATENTOPS_INLINE static void tn_block(const gemm::TnJob& job, const gemm::Strided (&left)[kTiles],
                                        int64_t at, PrefetchList& ahead) {
    const TileBlock<kTiles, kAcross> block{job.c.data + job.first_m + at, job.c.pitch};
    block.load();
    block.template multiply<Side::right>(
        left, {job.a_strided.data + at * gemm::kWordBytes, job.a_strided.stride},
        ceil_div(job.k, kTileDepth), ahead);
    block.store();
  }

  static void tn(const gemm::TnJob& job, PrefetchList& ahead) {
    // B^T, with zeros from k to a whole tile.
    alignas(kLineBytes) float transposed[kTiles * kTileRows][gemm::kMaxTnDepth / 2 + kLanes];
    const int words = (job.k + 1) / 2;
    gemm::Strided left[kTiles];
    for (int i = 0; i < kTiles; ++i) {
      left[i] = {reinterpret_cast<const std::byte*>(transposed[i * kTileRows]),
                 sizeof transposed[0]};
      for (int word = 0; word < words; word += kLanes) {
        Vec square[kLanes];
#pragma GCC unroll 16
        for (int w = 0; w < kLanes; ++w)
          square[w] = word + w < words ? load(job.b.row(word + w) + i * kLanes) : Vec{};
        transpose(square);
#pragma GCC unroll 16
        for (int n = 0; n < kLanes; ++n) store(&transposed[i * kTileRows + n][word], square[n]);
      }
    }
    rescale_rows(job);
    int64_t at = 0;
    for (; at + kLanes < job.m; at += 2 * kLanes) tn_block<2>(job, left, at, ahead);
    if (at < job.m) tn_block<1>(job, left, at, ahead);
  }
};

// The operands have mixed bits, since a unit may draw less power on zeros, and run faster.
inline int64_t amx_peak_probe(int64_t steps) {
  alignas(kLineBytes) uint16_t operand[kTileRows * kTileDepth];
  for (int i = 0; i < kTileRows * kTileDepth; ++i) operand[i] = 0x3c00 | (i * 40503 & 0x81ff);
  tile_load<4>(operand, kTileRowBytes);
  tile_load<5>(operand, kTileRowBytes);
  tile_load<6>(operand, kTileRowBytes);
  tile_load<7>(operand, kTileRowBytes);
  TileBlock<2, 2>::zero();
  // A round takes about as long as eight steps of a vector kernel's probe.
  const int64_t rounds = ceil_div(steps, 8);
  for (int64_t round = 0; round < rounds; ++round) {
    tile_dot<0, 4, 6>();
    tile_dot<1, 4, 7>();
    tile_dot<2, 5, 6>();
    tile_dot<3, 5, 7>();
  }
  return rounds * 4 * 2 * kTileRows * kLanes * kTileDepth;
}

LATENTOPS_ISA_END
