// indexer_cache_write and lightning_indexer.
#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "exact_attention.h"
#include "test_cache.h"

namespace latentops::test {
namespace {

class Indexer : public OnBackend {};
LATENTOPS_ON_EACH_BACKEND(Indexer);
using IndexerOnCpu = Indexer;
LATENTOPS_ON_EACH_ISA(IndexerOnCpu);

constexpr std::array kKeyTypes = {DType::fp16, DType::bf16, DType::fp32, DType::uint8};

// A key cache, addressed from the definition of its fp8 form.
struct Keys {
  Keys(DType type, int64_t pages, int64_t rows, int64_t depth, Random& random)
      : is_fp8(type == DType::uint8),
        page_size(rows),
        width(depth),
        array(type, {pages, rows, depth + (is_fp8 ? 4 : 0)},
              is_fp8 ? Spacing::page_gaps : Spacing::gaps, random) {}

  int64_t position(int64_t slot, int64_t d) const {
    return is_fp8 ? slot / page_size * page_size * (width + 4) + slot % page_size * width + d
                  : slot * width + d;
  }
  int64_t scale_position(int64_t slot) const {
    return position(slot / page_size * page_size, page_size * width) + slot % page_size * 4;
  }

  double scale(int64_t slot) const {
    uint32_t code = 0;
    for (int b = 0; b < 4 && is_fp8; ++b) code |= array.code(scale_position(slot) + b) << 8 * b;
    return is_fp8 ? decode(DType::fp32, code) : 1;
  }
  DType stored_type() const { return is_fp8 ? DType::fp8_e4m3fn : array.dtype; }
  double stored(int64_t slot, int64_t d) const {
    return decode(stored_type(), array.code(position(slot, d)));
  }

  // Returns what the row then holds.
  Values set(int64_t slot, Values values, double by) const {
    for (int b = 0; b < 4 && is_fp8; ++b)
      array.set(scale_position(slot) + b, encode(DType::fp32, by) >> 8 * b & 0xff);
    for (int64_t d = 0; d < width; ++d) {
      array.set(position(slot, d), is_fp8 ? encode(stored_type(), values[d] / by) : values[d]);
      values[d] = stored(slot, d) * scale(slot);
    }
    return values;
  }

  bool is_fp8;
  int64_t page_size;
  int64_t width;
  Array array;
};

TEST_P(Indexer, AWriteMatchesTheFormat) {
  for_each_seed(60, [&](Random& random) {
    const Keys keys(kKeyTypes.at(random.between(0, 3)), 3, random.pick({1, 5, 64}),
                    random.pick({1, 30, 128, 131}), random);
    const int64_t tokens = random.pick({0, 1, 14});
    const Array k = random_array(kFloats.at(random.between(0, 2)), {tokens, keys.width}, random);
    k.fill([&](int64_t i) {
      return k.get(i) * std::array{1.0, 0.0, 300.0, 1e-3}.at(i / keys.width % 4);
    });
    std::vector<int64_t> slots(tokens);
    for (int64_t& slot : slots) slot = random.between(-1, 3 * keys.page_size - 1);
    slots = with_sure_winners(slots);
    std::map<int64_t, int64_t> last_token;
    for (int64_t t = 0; t < tokens; ++t) last_token[slots[t]] = t;
    last_token.erase(-1);
    run(indexer_cache_write, {keys.array, k, random_indices({tokens}, slots, random)}, context());

    std::vector<int64_t> written;
    for (const auto& [slot, token] : last_token) {
      const Values row = k.row(token);
      const double largest = std::max({std::ranges::max(row), -std::ranges::min(row), 1e-4});
      ASSERT_EQ(keys.scale(slot), keys.is_fp8 ? std::exp2(std::ceil(std::log2(largest / 448))) : 1);
      for (int64_t d = 0; d < keys.width; ++d) {
        ASSERT_TRUE(
            is_close(keys.stored_type(), keys.stored(slot, d), {row[d] / keys.scale(slot), 0}));
        written.push_back(keys.position(slot, d));
      }
      for (int b = 0; b < 4 && keys.is_fp8; ++b) written.push_back(keys.scale_position(slot) + b);
    }
    ASSERT_TRUE(keys.array.only_wrote(written));
  });
}

std::vector<int64_t> row_of(const Array& out, int64_t token) {
  std::vector<int64_t> row(out.shape[1]);
  for (int64_t i = 0; i < out.shape[1]; ++i)
    row[i] = static_cast<int32_t>(out.code(token * out.shape[1] + i));
  return row;
}

// Small whole numbers make every score exact in fp32, so the order is known to the last tie.
TEST_P(Indexer, SelectsTheExactBestInOrder) {
  for_each_seed(50, [&](Random& random) {
    const bool is_long = random.one_in(4);
    const Batch batch = Batch::random(is_long ? 2600 : 150, random);
    const int64_t depth = is_long ? 6 : random.pick({1, 17, 128});
    const int64_t heads = random.pick({1, 4, 20, is_long || depth > 17 ? 9 : 64});
    const Keys keys(kKeyTypes.at(random.between(0, 3)), batch.pages, batch.page_size, depth,
                    random);
    keys.array.reset(std::byte{0xff});
    const auto whole = [&](int64_t) { return static_cast<double>(random.between(-3, 3)); };
    std::map<int64_t, Values> rows;
    for (const int64_t slot : batch.used_slots()) {
      const double scale = random.pick({0.25, 1.0, 3.0});
      Values row(depth);
      for (double& value : row) value = whole(0) * scale;
      rows[slot] = keys.set(slot, row, scale);
    }
    const DType type =
        keys.is_fp8 || random.one_in(2) ? kFloats.at(random.between(0, 2)) : keys.array.dtype;
    const Array q = random_array(type, {batch.tokens, heads, depth}, random).fill(whole);
    const Array weights =
        random_array(random.pick({q.dtype, DType::fp32}), {batch.tokens, heads}, random)
            .fill(whole);
    const int64_t top_k = random.pick({1, 7, 100, 700});
    const bool causal = !random.one_in(4);
    const bool as_slots = random.one_in(2);
    const Array out = random_output(DType::int32, {batch.tokens, top_k}, random);
    run_in_exact_workspace(
        LightningIndexerArgs{q, weights, keys.array, batch.block_table, batch.seq_lens, top_k,
                             batch.query_lens, causal, as_slots, out},
        context(static_cast<int>(random.between(1, 3))));

    batch.for_each_token(causal, [&](int64_t token, const std::vector<int64_t>& slots) {
      Values scores(slots.size());
      for (int64_t row = token * heads; row < (token + 1) * heads; ++row) {
        const Values query = q.row(row);
        const double weight = weights.get(row);
        for (size_t j = 0; j < slots.size(); ++j)
          scores[j] += weight * std::max(0.0, dot(query, rows.at(slots[j])));
      }
      std::vector<int64_t> best(slots.size());
      std::iota(best.begin(), best.end(), 0);
      std::ranges::sort(best, {}, [&](int64_t j) { return std::pair(-scores[j], j); });
      for (int64_t& j : best) j = as_slots ? slots[j] : j;
      best.resize(top_k, -1);
      ASSERT_EQ(row_of(out, token), best);
    });
  });
}

// The best of one sequence whose keys are single values.
std::vector<int64_t> select(const Array& keys, const Context& context, int64_t top_k = 2048) {
  const Array ones = Array(DType::fp32, {1, 1, 1}).fill(1);
  const Array out(DType::int32, {1, top_k});
  run(lightning_indexer,
      {.q = ones,
       .weights = Tensor(ones.data, ones.dtype, {1, 1}),
       .key_cache = keys,
       .block_table = Array(DType::int32, {1, 1}).fill(0),
       .seq_lens = indices({keys.shape[1]}),
       .top_k = top_k,
       .out = out},
      context);
  return row_of(out, 0);
}

TEST_P(Indexer, TiesGoToTheLowerPositions) {
  const auto is_positive = [](int64_t j) { return j % 83 == 82; };
  const Array keys = Array(DType::fp32, {1, 8320, 1}).fill([&](int64_t j) {
    return is_positive(j) ? j : -(j % 2);
  });
  std::vector<int64_t> expected;
  for (int64_t j = 8319; j >= 0; --j) {
    if (is_positive(j)) expected.push_back(j);
  }
  ASSERT_EQ(expected.size(), 100);
  for (int64_t j = 0; expected.size() < 2048; ++j) {
    if (!is_positive(j)) expected.push_back(j);
  }
  EXPECT_EQ(select(keys, context(2)), expected);
}

TEST_P(Indexer, RisingScoresKeepDisplacingTheBest) {
  std::vector<int64_t> expected(2048);
  std::iota(expected.rbegin(), expected.rend(), 20'000 - 2048);
  EXPECT_EQ(
      select(Array(DType::fp32, {1, 20'000, 1}).fill([](int64_t j) { return j; }), context(2)),
      expected);
}

TEST_P(Indexer, ALargeTopKIsSorted) {
  constexpr int64_t kKeys = 5003;  // a prime, so the scores are a permutation
  std::vector<int64_t> expected(kKeys);
  for (int64_t j = 0; j < kKeys; ++j) expected[kKeys - 1 - j * 77 % kKeys] = j;
  expected.resize(4500);
  const Array keys =
      Array(DType::fp32, {1, kKeys, 1}).fill([](int64_t j) { return j * 77 % kKeys; });
  EXPECT_EQ(select(keys, context(), 4500), expected);
}

TEST_P(Indexer, InfinityRanksFirstAndNanLast) {
  const Array keys =
      Array(DType::fp32, {1, 4, 1}).fill([](int64_t j) { return Values{NAN, -1, INFINITY, 2}[j]; });
  std::vector<int64_t> expected = {2, 3, 1, 0};
  expected.resize(2048, -1);
  EXPECT_EQ(select(keys, context()), expected);
}

TEST_P(IndexerOnCpu, ThreadsShareOneSequenceAndChangeNothing) {
  Random random(0);
  const Array keys = unit_array(DType::bf16, {3100, 1, 64}, random);
  const Array q = unit_array(DType::bf16, {1, 48, 64}, random);
  const Array weights = unit_array(DType::fp32, {1, 48}, random);
  const Array table = Array(DType::int32, {1, 3100}).fill([](int64_t page) { return page; });
  const auto run = [&](int64_t page_size, const Context& with) {
    const int64_t row = keys.strides[0];
    const Tensor pages(keys.data, keys.dtype, {3100 / page_size, page_size, 64},
                       {page_size * row, row, keys.strides[2]});
    const Array out(DType::int32, {1, 500});
    lightning_indexer({q, weights, pages, table, indices({3100}), 500, {}, true, false, out}, with);
    return row_of(out, 0);
  };
  CountingPool pool;
  EXPECT_EQ(run(1, pool.context(4)), run(100, {.threads = 1}));
  EXPECT_EQ(pool.workers, 4);
}

}  // namespace
}  // namespace latentops::test
