// mla_attention and sparse_mla_attention.
#include <sys/mman.h>

#include <cmath>
#include <map>
#include <utility>

#include "exact_attention.h"
#include "test_cache.h"

namespace latentops::test {
namespace {

class Mla : public OnBackend {};
LATENTOPS_ON_EACH_BACKEND(Mla);
using MlaOnCpu = Mla;
LATENTOPS_ON_EACH_ISA(MlaOnCpu);

// The queries and results of a call, and the rows that it should find in its cache.
struct Queries {
  Queries(DType type, int64_t tokens, int64_t heads, const CacheSize& size, Random& random)
      : latent(unit_array(type, {tokens, heads, size.latent}, random)),
        rope(unit_array(type, {tokens, heads, size.rope}, random)),
        out(random_output(type, latent.shape, random)),
        lse(random_output(DType::fp32, {tokens, heads}, random)),
        scale(random.pick({1, 1, -1}) / std::sqrt(size.width())) {}

  // All other rows become NaN.
  void fill(const TestCache& cache, const std::vector<int64_t>& slots, Random& random) {
    cache.fill_bytes(0xff);
    for (const int64_t slot : slots) {
      if (slot < 0) continue;
      cache.set_random_row(slot, random);
      rows[slot] = cache.row(slot);
    }
  }

  void expect(int64_t token, const std::vector<int64_t>& slots) {
    std::vector<const Values*> seen;
    for (const int64_t slot : slots) {
      if (slot >= 0) seen.push_back(&rows.at(slot));
    }
    for (int64_t row = token * latent.shape[1]; row < (token + 1) * latent.shape[1]; ++row) {
      Values query = latent.row(row);
      for (const double value : rope.row(row)) query.push_back(value);
      Values scores;
      for (const Values* key : seen) scores.push_back(scale * dot(query, *key));
      expected.add(scores, seen, latent.shape[2], sink_of(sinks, row % latent.shape[1]));
    }
  }

  MlaAttentionArgs args(const LatentCache& cache, const Batch& batch, bool causal = true) const {
    return {latent, rope, cache, batch.block_table, batch.seq_lens, scale, batch.query_lens, causal,
            out,    lse,  sinks, batch.window};
  }

  Array latent;
  Array rope;
  Array out;
  Array lse;
  Array sinks;
  double scale;
  std::map<int64_t, Values> rows;
  ExactAttention expected;
};

void check_a_call(const CacheKind& kind, DType type, CacheSize size, int64_t heads,
                  const Batch& batch, bool causal, Random& random, const Context& context) {
  size.pages = batch.pages;
  size.page_size = batch.page_size;
  const TestCache cache(kind, type, size, random, true);
  Queries queries(type, batch.tokens, heads, size, random);
  queries.sinks = random_sinks(heads, random);
  queries.fill(cache, batch.used_slots(), random);
  run_in_exact_workspace(queries.args(cache, batch, causal), context);
  batch.for_each_token(causal,
                       [&](int64_t token, const auto& slots) { queries.expect(token, slots); });
  ASSERT_TRUE(queries.expected.matches(queries.out, queries.lse));
}

TEST_P(Mla, MatchesFloat64InEveryFormat) {
  for (const CacheKind& kind : kCacheKinds) {
    for (const DType type : kFloats) {
      SCOPED_TRACE(kind.name);
      for_each_seed(3, [&](Random& random) {
        const int64_t heads = random.pick({1, 2, 5, 16, 20, 33});
        check_a_call(kind, type, random_size({kind}, random), heads,
                     Batch::random(heads > 5 ? 40 : 200, random), !random.one_in(4), random,
                     context(2));
      });
    }
  }
}

TEST_P(Mla, LongContextsAreFoldedFromParts) {
  for_each_seed(10, [&](Random& random) {
    const CacheSize size{0, 0, random.pick({12, 33}), random.pick({0, 4})};
    check_a_call(kind_named("rows"), kFloats.at(random.between(0, 2)), size,
                 random.pick({1, 3, 17}), Batch::random(2600, random), true, random, context(3));
  });
}

TEST_P(Mla, AWindowMatchesFloat64InEveryFormat) {
  for (const CacheKind& kind : kCacheKinds) {
    SCOPED_TRACE(kind.name);
    for_each_seed(6, [&](Random& random) {
      Batch batch = Batch::random(300, random);
      batch.set_window(random.pick<int64_t>({1, 2, 16, 33, 97, 128, int64_t{1} << 62}), random);
      check_a_call(kind, kFloats.at(random.between(0, 2)), random_size({kind}, random),
                   random.pick({1, 2, 5, 16, 33}), batch, true, random, context(2));
    });
  }
}

TEST_P(Mla, WindowsOfLongChunksAndLongWindows) {
  for_each_seed(8, [&](Random& random) {
    const bool is_chunk = random.one_in(2);
    Batch batch({is_chunk ? 400 : 2600, 5}, {is_chunk ? 150 : 2, 7}, 16, random);
    batch.set_window(is_chunk ? random.pick({1, 5, 100}) : random.between(800, 1700), random);
    check_a_call(kind_named("rows"), kFloats.at(random.between(0, 2)), {0, 0, 16, 8},
                 random.pick({1, 3}), batch, true, random, context(3));
  });
}

// It would take minutes to read a quarter of a billion keys.
TEST_P(Mla, WorkFollowsTheWindow) {
  Random random(0);
  const TestCache cache(kind_named("rows"), DType::bf16, {1, 16, 16, 8}, random);
  Queries queries(DType::bf16, 1, 3, cache.size, random);
  queries.fill(cache, {13, 14, 15}, random);
  queries.expect(0, {13, 14, 15});
  const Array page = indices({0});
  Tensor table(page.data, page.dtype, {1, 1 << 24});
  table.strides[0] = table.strides[1] = 0;
  run(mla_attention,
      {queries.latent,
       queries.rope,
       cache,
       table,
       indices({1 << 28}),
       queries.scale,
       {},
       true,
       queries.out,
       queries.lse,
       {},
       3},
      context(2));
  EXPECT_TRUE(queries.expected.matches(queries.out, queries.lse));
}

TEST_P(Mla, DeepSeeksWidthsInEveryFormat) {
  for (const CacheKind& kind : kCacheKinds) {
    SCOPED_TRACE(kind.name);
    for_each_seed(2, [&](Random& random) {
      check_a_call(
          kind, kind.latent == DType::none ? random.pick({DType::fp16, DType::bf16}) : DType::bf16,
          {}, random.pick({4, 16, 16, 24, 40}), Batch({random.between(65, 100)}, {1}, 16, random),
          true, random, context());
    });
  }
}

TEST_P(Mla, VeryWideRowsAndVeryLongContexts) {
  Random random(3);
  check_a_call(kind_named("split"), DType::fp16, {0, 0, 1100, 136}, 2, Batch({35}, {1}, 4, random),
               true, random, context());
  check_a_call(kind_named("rows"), DType::bf16, {0, 0, 8, 0}, 1, Batch({33'000}, {1}, 64, random),
               true, random, context());
}

TEST_P(Mla, KeysMayLieBeyondTheRangeOfFp16Queries) {
  Random random(4);
  const TestCache cache(kind_named("fp8_ds_mla"), DType::fp16, {1, 4, 128, 16}, random);
  Queries queries(DType::fp16, 1, 2, cache.size, random);
  queries.fill(cache, {0, 1}, random);
  queries.rope.fill(0x1p-20);
  Values row = queries.rows[1];
  row.back() = 0x1p23;
  cache.set_row(1, row);
  queries.rows[1] = cache.row(1);
  queries.expect(0, {0, 1});
  run(sparse_mla_attention,
      {queries.latent, queries.rope, cache, random_indices({1, 2}, {0, 1}, random), queries.scale,
       queries.out, queries.lse},
      context());
  EXPECT_TRUE(queries.expected.matches(queries.out, queries.lse));
}

TEST_P(Mla, OddSizes) {
  Random random(9);
  for (const CacheSize& size :
       {CacheSize{0, 0, 256, 32}, CacheSize{0, 0, 512, 0}, CacheSize{0, 0, 513, 2}}) {
    for (const int64_t heads : {1, 12, 20, 40}) {
      check_a_call(kind_named(heads < 20 ? "split" : "rows"), DType::bf16, size, heads,
                   Batch({13}, {1}, 4, random), true, random, context());
    }
  }
}

TEST_P(Mla, NothingToAttendToGivesZeros) {
  Random random(11);
  const CacheSize size{0, 0, 48, 16};
  for (const DType type : kFloats) {
    check_a_call(kind_named("rows"), type, size, 4, Batch({0, 5}, {1, 1}, 4, random), true, random,
                 context());
    check_a_call(kind_named("rows"), type, size, 4, Batch({260, 3}, {8, 8}, 16, random), true,
                 random, context());
  }
}

// Long gaps as well as short ones, and only even slots.
std::vector<int64_t> slots_with_gaps(int64_t count, const CacheSize& size, Random& random) {
  std::vector<int64_t> slots(count);
  for (int64_t i = 0, gap = 0; i < count; ++i, --gap) {
    if (gap <= 0 && random.one_in(20)) gap = random.pick({1, 1, 5, 700});
    slots[i] = gap > 0 ? -gap : random.between(0, size.slots() - 1) & -2;
  }
  return slots;
}

TEST_P(Mla, SparseOverTwoCachesOfAnyFormats) {
  for (const CacheKind& kind : kCacheKinds) {
    SCOPED_TRACE(kind.name);
    for_each_seed(5, [&](Random& random) {
      const DType type = kFloats.at(random.between(0, 2));
      const CacheKind& other = kCacheKinds.at(random.between(0, std::ssize(kCacheKinds) - 1));
      const CacheSize size = random_size({kind, other}, random);
      const TestCache cache(kind, type, size, random, true);
      const TestCache extra(other, type, {3, 5, size.latent, size.rope}, random, true);
      const int64_t count = random.pick({0, 1, 32, 130});
      const int64_t extra_count = random.pick({0, 1, 45, 900});
      const std::vector<int64_t> slots = slots_with_gaps(2 * count, size, random);
      const std::vector<int64_t> extra_slots = slots_with_gaps(2 * extra_count, extra.size, random);
      Queries queries(type, 2, extra_count > 45 ? 3 : random.pick({2, 16, 70}), size, random);
      queries.sinks = random_sinks(queries.latent.shape[1], random);
      constexpr int64_t kExtra = 1000;  // where the second cache's rows go in `queries.rows`
      queries.fill(extra, extra_slots, random);
      for (auto& [slot, row] : std::exchange(queries.rows, {})) queries.rows[kExtra + slot] = row;
      queries.fill(cache, slots, random);
      const Array listed = random_indices({2, count}, slots, random);
      const Array extra_listed = random_indices({2, extra_count}, extra_slots, random);
      run_in_exact_workspace(
          SparseMlaAttentionArgs{queries.latent, size.rope > 0 ? queries.rope : Array(), cache,
                                 listed, queries.scale, queries.out, queries.lse, queries.sinks,
                                 extra, extra_listed},
          context(2));
      for (int64_t t = 0; t < 2; ++t) {
        std::vector<int64_t> seen(slots.begin() + t * count, slots.begin() + (t + 1) * count);
        for (const int64_t slot : std::span(extra_slots).subspan(t * extra_count, extra_count))
          seen.push_back(slot < 0 ? slot : kExtra + slot);
        queries.expect(t, seen);
      }
      ASSERT_TRUE(queries.expected.matches(queries.out, queries.lse));
    });
  }
}

TEST_P(Mla, SparseMatchesFloat64InEveryFormat) {
  for (const CacheKind& kind : kCacheKinds) {
    SCOPED_TRACE(kind.name);
    for_each_seed(5, [&](Random& random) {
      const DType type = kFloats.at(random.between(0, 2));
      const TestCache cache(kind, type, random_size({kind}, random), random, true);
      const int64_t tokens = random.between(1, 3);
      const int64_t count = random.pick({0, 1, 30, 120, 1100});
      const std::vector<int64_t> slots = slots_with_gaps(tokens * count, cache.size, random);
      Queries queries(type, tokens, count > 30 ? 3 : random.pick({16, 130}), cache.size, random);
      queries.fill(cache, slots, random);
      const Array listed = random_indices({tokens, count}, slots, random);
      run_in_exact_workspace(SparseMlaAttentionArgs{queries.latent, queries.rope, cache, listed,
                                                    queries.scale, queries.out, queries.lse},
                             context(2));
      for (int64_t t = 0; t < tokens; ++t)
        queries.expect(t, {slots.begin() + t * count, slots.begin() + (t + 1) * count});
      ASSERT_TRUE(queries.expected.matches(queries.out, queries.lse));
    });
  }
}

// The codes of tokens [first, first + count) of both results.
std::vector<uint32_t> codes_of(const Queries& queries, int64_t first, int64_t count) {
  std::vector<uint32_t> codes;
  for (const Array* result : {&queries.out, &queries.lse}) {
    const int64_t each = result->elements() / result->shape[0];
    for (int64_t i = first * each; i < (first + count) * each; ++i)
      codes.push_back(result->code(i));
  }
  return codes;
}

TEST_P(Mla, ASequenceHasTheSameBitsInAnyBatchAtAnyPageSizeOnAnyThreads) {
  size_t turn = 0;  // Heads for each kernel. The batch's other sequences may take another.
  for_each_seed(6, [&](Random& random) {
    const DType type = random.pick({DType::bf16, DType::fp32});
    const int64_t length = GetParam() == "reference" ? 13 : random.between(2048, 2500);
    const int64_t count = random.pick({1, 3});
    const int64_t heads = std::array{16, 50, 2, 5}.at(turn++ % 4);
    const CacheSize widths{0, 0, 64, 32};
    const Queries own(type, count, heads, widths, random);
    const uint64_t row_seed = random.between(0, 1000);

    // `before` is the length of a sequence that comes first. Unused rows are NaN or zeros.
    const auto run = [&](const char* kind, int64_t before, int64_t page_size, int threads,
                         uint8_t unused) {
      const int64_t first = before > 0 ? 2 : 0;
      const Batch batch({before, length, before / 9}, {first, count, first}, page_size, random);
      const TestCache cache(kind_named(kind), type, {batch.pages, page_size, 64, 32}, random);
      cache.fill_bytes(unused);
      Random rows(row_seed);
      for (const int64_t b : {1, 0, 2}) {
        for (int64_t j = 0; j < batch.lengths[b]; ++j) cache.set_random_row(batch.slot(b, j), rows);
      }
      Queries queries(type, batch.tokens, heads, widths, random);
      queries.scale = own.scale;
      for (int64_t i = 0; i < own.latent.elements(); ++i)
        queries.latent.set(first * heads * 64 + i, own.latent.get(i));
      for (int64_t i = 0; i < own.rope.elements(); ++i)
        queries.rope.set(first * heads * 32 + i, own.rope.get(i));
      test::run(mla_attention, queries.args(cache, batch), context(threads));
      return codes_of(queries, first, count);
    };
    const std::vector<uint32_t> alone = run("rows", 0, 64, 1, 0);
    EXPECT_EQ(run("rows", 0, 4, 2, 0xff), alone);
    EXPECT_EQ(run("split", 100, 1, 3, 0xff), alone);
    EXPECT_EQ(run("nz", length / 2, 48, 7, 0xff), alone);
  });
}

// Alone, a GPU gives each part of a context to a block. Among this many, one block takes them all.
TEST_P(Mla, ASequenceHasTheSameBitsAmongAThousandOthers) {
  for (const DType type : {DType::fp16, DType::fp32}) {
    Random random(5);
    std::vector<int64_t> lengths(1024, 0);
    std::vector<int64_t> counts(1024, 1);
    lengths[0] = 1100, lengths[700] = 3, counts[300] = 0, counts[700] = 2;
    const Batch batch(lengths, counts, 128, random);
    const TestCache cache(kind_named("rows"), type, {batch.pages, 128, 16, 8}, random);
    Queries queries(type, batch.tokens, 2, cache.size, random);
    queries.fill(cache, batch.used_slots(), random);
    MlaAttentionArgs args = queries.args(cache, batch);
    run(mla_attention, args, context());
    batch.for_each_token(true,
                         [&](int64_t token, const auto& slots) { queries.expect(token, slots); });
    ASSERT_TRUE(queries.expected.matches(queries.out, queries.lse));

    const std::vector<uint32_t> among_others = codes_of(queries, 0, 1);
    queries.out.reset();
    for (Tensor* each : {&args.q_latent, &args.q_rope, &args.block_table, &args.seq_lens,
                         &args.query_lens, &args.out, &args.lse})
      *each = each->slice(0, 0, 1);
    run(mla_attention, args, context());
    EXPECT_EQ(codes_of(queries, 0, 1), among_others);
  }
}

// Causal blocks that are cut into slices, and one token's heads over the rows of an 8-bit cache.
TEST_P(MlaOnCpu, ManyThreadsShareOneSequenceAndChangeNothing) {
  Random random(0);
  Batch batch({800}, {70}, 16, random);
  const TestCache cache(kind_named("fp8_ds_mla"), DType::bf16, {batch.pages, 16, 128, 2}, random);
  Queries chunk(DType::bf16, 70, 5, cache.size, random);
  const Queries token(DType::bf16, 1, 128, cache.size, random);
  chunk.fill(cache, batch.used_slots(), random);
  const Array listed = random_indices({1, 800}, batch.used_slots(), random);
  const Array extra_listed = random_indices({1, 500}, batch.used_slots(), random);
  CountingPool pool;
  const auto run = [&](int threads) {
    mla_attention(chunk.args(cache, batch), pool.context(threads));
    EXPECT_EQ(pool.workers, threads);
    sparse_mla_attention({token.latent,
                          token.rope,
                          cache,
                          listed,
                          token.scale,
                          token.out,
                          token.lse,
                          {},
                          cache,
                          extra_listed},
                         pool.context(threads));
    EXPECT_EQ(pool.workers, threads);
    return std::pair(codes_of(chunk, 0, 70), codes_of(token, 0, 1));
  };
  EXPECT_EQ(run(1), run(8));
  batch.set_window(600, random);
  EXPECT_EQ(run(1), run(8));
}

TEST_P(MlaOnCpu, RowsPastFourAndEightGibAreFound) {
  constexpr int64_t kPages = 58'256;  // of 128 rows: just over 8 GiB
  constexpr size_t kBytes = kPages * 128 * 576 * 2;
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(memory, MAP_FAILED);
  const std::shared_ptr<void> mapping(memory, [](void* held) { munmap(held, kBytes); });
  Random random(1);
  const LatentCache large{.latent = Tensor(memory, DType::bf16, {kPages, 128, 576})};
  const TestCache small(kind_named("rows"), DType::bf16, {1, 2}, random);
  Queries queries(DType::bf16, 1, 2, small.size, random);
  queries.fill(small, {0, 1}, random);
  const Array far = indices({3'728'271, 7'456'541});
  cache_copy({small, indices({0, 1}), large, far}, context());

  const Array read(DType::fp32, {2, 576});
  cache_read({large, far, DType::fp32, read.slice(1, 0, 512), read.slice(1, 512, 576)}, context());
  EXPECT_EQ(read.row(0), queries.rows[0]);
  EXPECT_EQ(read.row(1), queries.rows[1]);

  queries.expect(0, {0, 1});
  const Tensor listed(far.data, far.dtype, {1, 2});
  sparse_mla_attention(
      {queries.latent, queries.rope, large, listed, queries.scale, queries.out, queries.lse},
      context());
  EXPECT_TRUE(queries.expected.matches(queries.out, queries.lse));
  queries.out.reset();
  const LatentCache by_row{.latent = Tensor(memory, DType::bf16, {kPages * 128, 1, 576})};
  mla_attention({queries.latent,
                 queries.rope,
                 by_row,
                 listed,
                 indices({2}),
                 queries.scale,
                 {},
                 true,
                 queries.out,
                 queries.lse},
                context());
  EXPECT_TRUE(queries.expected.matches(queries.out, queries.lse));
}

TEST(MlaWorkspace, DoesNotGrowWithTheContext) {
  const auto bytes_for = [](int64_t pages) {
    return workspace_size(
        MlaAttentionArgs{.q_latent = {nullptr, DType::bf16, {1, 128, 512}},
                         .q_rope = {nullptr, DType::bf16, {1, 128, 64}},
                         .cache = {.latent = {nullptr, DType::bf16, {pages, 64, 576}}},
                         .block_table = {nullptr, DType::int32, {1, pages}},
                         .seq_lens = {nullptr, DType::int32, {1}},
                         .scale = 1},
        {.threads = 2});
  };
  EXPECT_EQ(bytes_for(256), bytes_for(2560));
  EXPECT_LT(bytes_for(2560), 3 << 20);
}

TEST(MlaRefusals, NameTheArgumentAndWriteNothing) {
  Random random(0);
  const TestCache cache(kind_named("rows"), DType::bf16, {3, 4, 8, 2}, random);
  const Queries queries(DType::bf16, 2, 1, cache.size, random);
  const auto refused = [&](ErrorKind kind, const std::vector<int64_t>& table,
                           const std::vector<int64_t>& lengths, const std::vector<int64_t>& counts,
                           double scale = 1) {
    return refusal(kind, [&] {
      mla_attention({queries.latent, queries.rope, cache, random_indices({2, 2}, table, random),
                     indices(lengths), scale, indices(counts), true, queries.out, queries.lse});
    });
  };
  EXPECT_EQ(refused(ErrorKind::index, {0, 9, 1, 3}, {4, 5}, {1, 1}),
            "[mla_attention] block_table: expected one of the cache's 3 pages, got 3 at [1, 1]");
  EXPECT_EQ(refused(ErrorKind::index, {-1, 0, 1, 2}, {1, 5}, {1, 1}),
            "[mla_attention] block_table: expected one of the cache's 3 pages, got -1 at [0, 0]");
  EXPECT_EQ(
      refused(ErrorKind::index, {0, 0, 1, 2}, {4, 9}, {1, 1}),
      "[mla_attention] seq_lens: expected 0 to 8, what block_table holds, got 9 at position 1");
  EXPECT_EQ(refused(ErrorKind::value, {0, 0, 1, 2}, {4, 5}, {2, 1}),
            "[mla_attention] query_lens: expected a sum of 2, the query tokens, got 3");
  EXPECT_EQ(refused(ErrorKind::value, {0, 0, 1, 2}, {4, 5}, {-1, 3}),
            "[mla_attention] query_lens: expected 0 to 2, the query tokens, got -1 at position 0");
  EXPECT_EQ(refused(ErrorKind::value, {0, 0, 1, 2}, {4, 5}, {1, 1}, kNotGiven),
            "[mla_attention] scale: expected a finite number, got none");
  EXPECT_EQ(refusal(ErrorKind::index,
                    [&] {
                      sparse_mla_attention({queries.latent, queries.rope, cache,
                                            random_indices({2, 1}, {0, 12}, random), 1, queries.out,
                                            queries.lse});
                    }),
            "[sparse_mla_attention] slots: expected values below 12, the cache's slots, got 12 at "
            "position 1");
  const Batch batch({4, 5}, {1, 1}, 4, random);
  const auto refused_dense = [&](const std::function<void(MlaAttentionArgs&)>& change) {
    MlaAttentionArgs args = queries.args(cache, batch);
    change(args);
    return refusal(ErrorKind::value, [&] { mla_attention(args); });
  };
  const Array two(DType::fp32, {2});
  EXPECT_EQ(refused_dense([](auto& args) { args.window = 0; }),
            "[mla_attention] window: expected at least 1 key, or none, got 0");
  EXPECT_EQ(refused_dense([](auto& args) { args.window = 4, args.causal = false; }),
            "[mla_attention] window: expected none, as causal is false, got 4");
  EXPECT_EQ(refused_dense([&](auto& args) { args.sinks = two; }),
            "[mla_attention] sinks: expected shape [1], got [2]");

  const Array good = random_indices({2, 1}, {0, 1}, random);
  const auto refused_extra = [&](ErrorKind kind, const LatentCache& extra, const Tensor& slots) {
    return refusal(kind, [&] {
      sparse_mla_attention({queries.latent,
                            queries.rope,
                            cache,
                            good,
                            1,
                            queries.out,
                            queries.lse,
                            {},
                            extra,
                            slots});
    });
  };
  const TestCache narrow(kind_named("rows"), DType::bf16, {1, 2, 8, 0}, random);
  const TestCache half(kind_named("rows"), DType::fp16, {1, 2, 8, 2}, random);
  const TestCache small(kind_named("rows"), DType::bf16, {1, 1, 8, 2}, random);
  EXPECT_EQ(refused_extra(ErrorKind::value, {}, good),
            "[sparse_mla_attention] extra_slots: expected none without extra_cache, got a tensor");
  EXPECT_EQ(
      refused_extra(ErrorKind::value, small, {}),
      "[sparse_mla_attention] extra_slots: expected a tensor, as extra_cache is given, got none");
  EXPECT_EQ(refused_extra(ErrorKind::value, narrow, good),
            "[sparse_mla_attention] extra_cache: expected rows of 8 + 2, as cache, got 8 + 0");
  EXPECT_EQ(refused_extra(ErrorKind::type, half, good),
            "[sparse_mla_attention] q_latent: expected fp16, as the extra_cache, got bf16");
  EXPECT_EQ(refused_extra(ErrorKind::index, small, good),
            "[sparse_mla_attention] extra_slots: expected values below 1, the cache's slots, got 1 "
            "at position 1");
  EXPECT_TRUE(queries.out.only_wrote({}));
  EXPECT_TRUE(queries.lse.only_wrote({}));
}

}  // namespace
}  // namespace latentops::test
