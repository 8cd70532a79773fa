// Indices that another thread refills after their check. A pool stands in for that thread, since it
// is called between the check and the work. Every array lies against a guard page.
#include <thread>

#include "test_cache.h"

namespace latentops::test {
namespace {

constexpr double kFarOutside = 1 << 30;

Context refilling(std::function<void()>& refill) {
  const auto pool = [](void* erased, int workers, void (*work)(void*, int), void* job) {
    (*static_cast<std::function<void()>*>(erased))();
    std::vector<std::jthread> threads(workers);
    for (int worker = 0; worker < workers; ++worker)
      threads[worker] = std::jthread(work, job, worker);
  };
  return {.threads = 3, .parallel_for = pool, .pool = &refill};
}

Array counting(DType type, const Dims& shape) {
  return Array(type, shape).fill([](int64_t i) { return i; });
}

// Expects `written` to hold the same bytes as when the indices are left alone.
void expect_the_old_values_to_count(const std::function<void(const Context&)>& call,
                                    const std::vector<Array>& changed, const Array& written) {
  call({.threads = 1});
  const std::vector<std::byte> expected = written.bytes();
  written.reset();
  bool was_refilled = false;
  std::function<void()> refill = [&] {
    for (const Array& index : changed) index.fill(kFarOutside);
    was_refilled = true;
  };
  call(refilling(refill));
  EXPECT_TRUE(was_refilled);
  EXPECT_TRUE(written.bytes() == expected);
}

class ChangingIndices : public testing::TestWithParam<DType> {
 protected:
  static constexpr int64_t kTokens = 256;

  MlaAttentionArgs attention() const {
    return {.q_latent = q_.slice(2, 0, 512),
            .q_rope = q_.slice(2, 512, 576),
            .cache = {.latent = rows_},
            .block_table = table_,
            .seq_lens = lengths_,
            .scale = 0.04,
            .out = out_,
            .lse = lse_};
  }

  Random random_{1};
  Array rows_ = random_array(DType::fp32, {4, 64, 576}, random_);
  Array slots_ = counting(GetParam(), {kTokens});
  Array q_ = random_array(DType::fp32, {1, 16, 576}, random_);
  Array table_ = Array(GetParam(), {1, 24}).fill([](int64_t i) { return i % 4; });
  Array lengths_ = Array(GetParam(), {1}).fill(24 * 64);
  Array out_{DType::fp32, {1, 16, 512}};
  Array lse_{DType::fp32, {1, 16}};
};
INSTANTIATE_TEST_SUITE_P(, ChangingIndices, testing::Values(DType::int32, DType::int64),
                         [](const auto& each) { return std::string(name_of(each.param)); });

TEST_P(ChangingIndices, DoNotMoveAWrite) {
  const Array kv = random_array(DType::fp32, {kTokens, 576}, random_);
  const Array angles = random_array(DType::fp32, {kTokens, 64}, random_);
  const Array positions = counting(GetParam(), {kTokens});
  expect_the_old_values_to_count(
      [&](const Context& context) {
        cache_write({.cache = {.latent = rows_},
                     .kv = kv,
                     .cos = angles,
                     .sin = angles,
                     .slots = slots_,
                     .positions = positions},
                    context);
      },
      {slots_, positions}, rows_);
}

TEST_P(ChangingIndices, DoNotMoveACopy) {
  const Array target(DType::fp32, rows_.shape);
  expect_the_old_values_to_count(
      [&](const Context& context) {
        cache_copy({{.latent = rows_}, slots_, {.latent = target}, slots_}, context);
      },
      {slots_}, target);
}

TEST_P(ChangingIndices, DoNotLengthenASequence) {
  MlaAttentionArgs args = attention();
  const Array query_lens = Array(GetParam(), {1}).fill(1);
  args.query_lens = query_lens;
  expect_the_old_values_to_count([&](const Context& context) { mla_attention(args, context); },
                                 {lengths_, query_lens}, out_);
}

// Only a later part's entry goes bad, so the workers with the parts after it must stop waiting.
TEST_P(ChangingIndices, InABlockTableAreAnError) {
  std::function<void()> refill = [&] { table_.set(8, kFarOutside); };
  EXPECT_EQ(refusal(ErrorKind::index, [&] { mla_attention(attention(), refilling(refill)); }),
            "[mla_attention] block_table: expected one of the cache's 4 pages, got 1073741824 at "
            "[0, 8]");

  table_.set(8, 0);
  const Array weights = random_array(DType::fp32, {1, 16}, random_);
  const Array best(DType::int32, {1, 8});
  const LightningIndexerArgs args{.q = q_,
                                  .weights = weights,
                                  .key_cache = rows_,
                                  .block_table = table_,
                                  .seq_lens = lengths_,
                                  .top_k = 8,
                                  .out = best};
  EXPECT_TRUE(refusal(ErrorKind::index, [&] {
                lightning_indexer(args, refilling(refill));
              }).starts_with("[lightning_indexer] block_table: expected one of"));
}

TEST_P(ChangingIndices, InAListOfSlotsAreAnError) {
  const MlaAttentionArgs dense = attention();
  const Array listed = Array(GetParam(), {1, 1536}).fill([](int64_t i) { return i % kTokens; });
  std::function<void()> refill = [&] { listed.set(700, kTokens); };
  const SparseMlaAttentionArgs args{dense.q_latent, dense.q_rope, dense.cache, listed, 1,
                                    out_,           lse_};
  EXPECT_EQ(
      refusal(ErrorKind::index, [&] { sparse_mla_attention(args, refilling(refill)); }),
      "[sparse_mla_attention] slots: expected values below 256, the cache's slots, got 256 at "
      "position 700");
}

}  // namespace
}  // namespace latentops::test
