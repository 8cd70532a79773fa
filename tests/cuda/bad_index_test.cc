// A bad index is skipped and reported, and all else in the call is done.
#include <limits>

#include "differences.h"
#include "small_calls.h"
#include "write_case.h"

namespace latentops::test {
namespace {

using BadIndex = OnGpu;
constexpr int64_t kHuge = int64_t{1} << 62;

TEST_F(BadIndex, InEveryModeOfTheWrite) {
  Random random(0);
  for (int mode = 0; mode < 6; ++mode) {
    const int64_t limit = mode == 0 ? 16 : 64;
    for (const int64_t bad : {limit, kHuge}) {
      WriteCase write({.mode = CacheMode{mode}, .batches = 3, .length = 1, .outputs = true},
                      random);
      write.set_index({3, bad, mode == 0 ? 3 : 63});
      EXPECT_EQ(fault_of(write.args()), "index: expected values below " + std::to_string(limit) +
                                            ", got " + std::to_string(bad) + " at position 1");
      write.index_values[1] = -1;
      write.check();
    }
  }
}

TEST_F(BadIndex, InTheOtherWrites) {
  const Array kv = Array(DType::bf16, {2, 2 * kWidth}).fill(9);
  const Array angles = Array(DType::bf16, {2, kWidth}).fill(1);
  EXPECT_EQ(fault_of(CacheWriteArgs{.cache = cache_, .kv = kv, .slots = indices({6, 0})}),
            "slots: expected values below 6, got 6 at position 0");
  for (const int64_t position : {-1, 2}) {
    EXPECT_EQ(fault_of(CacheWriteArgs{.cache = cache_,
                                      .kv = kv,
                                      .cos = angles,
                                      .sin = angles,
                                      .slots = indices({1, 2}),
                                      .positions = indices({1, position})}),
              "positions: expected values from 0 and below 2, got " + std::to_string(position) +
                  " at position 1");
  }
  EXPECT_EQ(fault_of(IndexerCacheWriteArgs{rows_, kv, indices({5, 7})}),
            "slots: expected values below 6, got 7 at position 1");
  EXPECT_EQ(fault_of(NormRopeReshapeArgs{zeros_, Array(DType::bf16, {kWidth}).fill(1), angles,
                                         angles, angles, indices({3, 6}),
                                         Tensor(rows_.data, rows_.dtype, {3, 2, 1, 2 * kWidth})}),
            "slot_mapping: expected values below 6, got 6 at position 1");
  EXPECT_EQ(first_column(rows_), (Values{9, 9, 3, 0, 5, 9}));
}

TEST_F(BadIndex, ReadsZerosAndCopiesNothing) {
  const Array latent(DType::fp32, {2, kWidth});
  EXPECT_EQ(fault_of(CacheReadArgs{cache_, indices({4, kHuge}), DType::fp32, latent,
                                   Array(DType::fp32, {2, kWidth})})
                .substr(0, 30),
            "slots: expected values below 6");
  EXPECT_EQ(first_column(latent), (Values{5, 0}));

  const Array rows = Array(DType::bf16, {1, 3, 2 * kWidth}).fill(-1);
  const LatentCache target{.latent = rows, .latent_dim = kWidth};
  EXPECT_EQ(fault_of(CacheCopyArgs{cache_, indices({6, 1}), target, indices({0, 1})}),
            "source_slots: expected values below 6, got 6 at position 0");
  EXPECT_EQ(fault_of(CacheCopyArgs{cache_, indices({0, 3}), target, indices({3, 2})}),
            "target_slots: expected values below 3, got 3 at position 0");
  EXPECT_EQ(first_column(rows), (Values{-1, 2, 4}));
}

TEST_F(BadIndex, CopiesNothingWithinACache) {
  EXPECT_EQ(fault_of(CacheCopyArgs{cache_, indices({1, 6, 0}), cache_, indices({0, 2, 1})}),
            "source_slots: expected values below 6, got 6 at position 1");
  EXPECT_EQ(first_column(rows_), (Values{2, 1, 3, 4, 5, 6}));
}

TEST_F(BadIndex, RotatesToZeros) {
  const Array x = Array(DType::fp32, {2, 3, 2}).fill(7);
  const Array cos = Array(DType::fp32, {4, 2}).fill(1);
  const Array sin = Array(DType::fp32, {4, 2}).fill(0);
  for (const bool inverse : {false, true}) {
    const Array out(DType::fp32, x.shape);
    EXPECT_EQ(fault_of(RopeArgs{x, cos, sin, RopeStyle::pairs, out, inverse, indices({3, 4})}),
              "positions: expected values from 0 and below 4, got 4 at position 1");
    EXPECT_EQ(values_of(out), (Values{7, 7, 7, 7, 7, 7, 0, 0, 0, 0, 0, 0}));
  }
}

TEST_F(BadIndex, AttentionLeavesOutBadPagesAndSlots) {
  for (const int64_t page : {int64_t{-1}, int64_t{3}, kHuge}) {
    EXPECT_EQ(fault_of(attention_over(table(2, {0, 1, 2, page}), indices({4, 3}))),
              "block_table: expected values from 0 and below 3, got " + std::to_string(page) +
                  " at position 3");
    EXPECT_EQ(first_column(out_), (Values{2.5, 5.5}));
  }
  EXPECT_EQ(fault_of(SparseMlaAttentionArgs{zeros_, zeros_, cache_, table(2, {0, 6, 2, 4}), 1, out_,
                                            lse_}),
            "slots: expected values below 6, got 6 at position 1");
  EXPECT_EQ(first_column(out_), (Values{1, 4}));
}

TEST_F(BadIndex, ABadLengthCountsAsZero) {
  const Array pages = table(2, {0, 1, 2, 0});
  for (const int64_t length : {int64_t{-1}, int64_t{5}, kHuge, -kHuge}) {
    EXPECT_EQ(fault_of(attention_over(pages, indices({length, 1}))),
              "seq_lens: expected values from 0 and below 5, got " + std::to_string(length) +
                  " at position 0");
    EXPECT_EQ(first_column(out_), (Values{0, 5}));
    EXPECT_EQ(lse_.get(0), -std::numeric_limits<double>::infinity());
  }
  const Array lengths = indices({1, 1});
  EXPECT_EQ(fault_of(attention_over(pages, lengths, indices({-1, 2}))),
            "query_lens: expected values from 0 and below 3, got -1 at position 0");
  EXPECT_EQ(first_column(out_), (Values{5, 5}));
  EXPECT_EQ(fault_of(attention_over(pages, lengths, indices({1, 0}))),
            "query_lens: expected a sum of 2, got 1");
  EXPECT_EQ(first_column(out_), (Values{1, 0}));
  EXPECT_EQ(fault_of(attention_over(pages, lengths, indices({1, 2}))),
            "query_lens: expected a sum of 2, got 3");
  EXPECT_EQ(first_column(out_), (Values{1, 5}));
}

TEST_F(BadIndex, TheIndexerNeverReturnsAKeyOfABadPage) {
  for (const DType type : {DType::bf16, DType::fp32}) {
    const Array best(DType::int32, {1, 4});
    EXPECT_EQ(fault_of(LightningIndexerArgs{Array(type, {1, 1, 2 * kWidth}).fill(1),
                                            Array(type, {1, 1}).fill(1),
                                            rows_,
                                            table(1, {3, 1}),
                                            indices({4}),
                                            4,
                                            {},
                                            true,
                                            false,
                                            best}),
              "block_table: expected values from 0 and below 3, got 3 at position 0");
    EXPECT_EQ((std::array{best.code(0), best.code(1), best.code(2), best.code(3)}),
              (std::array{3U, 2U, ~0U, ~0U}));
  }
}

TEST_F(BadIndex, TheFirstCallsIsKeptUntilItIsReported) {
  const Array kv = numbered({1, 2 * kWidth});
  const Array first = indices({10});
  const Array second = indices({20});
  for (const Array* slots : {&first, &second}) {
    const DeviceCall call(CacheWriteArgs{.cache = cache_, .kv = kv, .slots = *slots});
    call.launch();
    call.download();
  }
  EXPECT_EQ(refusal(ErrorKind::index, check_device_errors),
            "[cache_write] slots: expected values below 6, got 10 at position 0 on cuda:0");
}

// Engines send all of their padding to one slot.
TEST_F(BadIndex, ARepeatedSlotHoldsValuesOfItsTokensAndHarmsNoOther) {
  const Array kv = numbered({9, 2 * kWidth});
  const Array slots = indices({0, 0, 0, 0, 0, 0, 0, 0, 2});
  const CacheWriteArgs args{.cache = cache_, .kv = kv, .slots = slots};
  rows_.fill(0);
  run_on_gpu(find_operator(args.kName), &args);
  for (const double value : rows_.row(0)) EXPECT_TRUE(value >= 1 && value <= 8);
  EXPECT_EQ(rows_.row(1), Values(2 * kWidth, 0));
  EXPECT_EQ(rows_.row(2), Values(2 * kWidth, 9));
}

}  // namespace
}  // namespace latentops::test
