// cache_write, cache_read and cache_copy, in every format.
#include <cmath>
#include <map>

#include "test_cache.h"

namespace latentops::test {
namespace {

class LatentCaches : public OnBackend {};
LATENTOPS_ON_EACH_BACKEND(LatentCaches);
using LatentCachesOnCpu = LatentCaches;
LATENTOPS_ON_EACH_ISA(LatentCachesOnCpu);

DType random_float(Random& random) { return kFloats.at(random.between(0, 2)); }

std::vector<int64_t> random_slots(int64_t count, const CacheSize& size, Random& random) {
  std::vector<int64_t> slots(count);
  for (int64_t& slot : slots)
    slot = random.one_in(6) ? -random.between(1, 3) : random.between(0, size.slots() - 1);
  return slots;
}

// The token that each written slot ends with.
std::map<int64_t, int64_t> last_tokens(const std::vector<int64_t>& slots) {
  std::map<int64_t, int64_t> tokens;
  for (int64_t token = 0; token < std::ssize(slots); ++token) {
    if (slots[token] >= 0) tokens[slots[token]] = token;
  }
  return tokens;
}

void check_a_write(const CacheKind& kind, const CacheSize& size, Random& random,
                   const Context& context) {
  const DType type = random_float(random);
  const TestCache cache(kind, random.one_in(3) ? random_float(random) : type, size, random);
  const auto [pages, page_size, latent, rope] = cache.size;
  const int64_t tokens = random.pick({0, 1, 5, 13, 37});
  const std::vector<int64_t> slots = with_sure_winners(random_slots(tokens, cache.size, random));
  const bool rotates = !random.one_in(4);
  const bool by_position = rotates && random.one_in(2);
  std::vector<int64_t> positions(tokens);
  for (int64_t t = 0; t < tokens; ++t)
    positions[t] = !by_position ? t : slots[t] < 0 ? -9 : random.between(0, 6);

  // With no rotary part, the end of the latent is rotated.
  const int64_t turned =
      rope > 0 ? rope : std::min(latent / 2 * 2, random.pick<int64_t>({2, 6, 32, 64}));
  const auto weights = [&](const Dims& shape) {
    return random_array(random.pick({type, DType::fp32}), shape, random);
  };
  const Array kv = random_array(type, {tokens, latent + rope}, random);
  const Array gamma = random.one_in(4) ? Array() : weights({latent});
  const Array cos = rotates ? weights({by_position ? 7 : tokens, turned}) : Array();
  const Array sin = rotates ? weights(cos.shape) : Array();
  const RopeStyle style = kStyles.at(random.between(0, 2));
  run(cache_write,
      {cache, kv, gamma, cos, sin, random_indices({tokens}, slots, random), 0.25, style,
       by_position ? random_indices({tokens}, positions, random) : Array()},
      context);

  for (const auto& [slot, token] : last_tokens(slots)) {
    const std::vector<double> row = kv.row(token);
    const std::vector<double> first(row.begin(), row.begin() + latent);
    ExactRow expected = gamma ? exact_norm(first, gamma.row(0), 0.25) : exact(first);
    std::ranges::copy(exact({row.begin() + latent, row.end()}), std::back_inserter(expected));
    if (rotates) {
      const auto end = expected.end() - turned;
      std::ranges::copy(exact_rope({end, expected.end()}, cos.row(positions[token]),
                                   sin.row(positions[token]), style, turned),
                        end);
    }
    ASSERT_TRUE(cache.holds(slot, expected));
  }
  ASSERT_TRUE(cache.only_wrote(slots));
}

TEST_P(LatentCaches, AWriteMatchesFloat64) {
  for (const CacheKind& kind : kCacheKinds) {
    SCOPED_TRACE(kind.name);
    for_each_seed(20, [&](Random& random) {
      check_a_write(kind, random_size({kind}, random), random, context());
    });
  }
}

TEST_P(LatentCaches, WithNoRotaryPartAWriteRotatesTheLatentsEnd) {
  for (const CacheKind& kind : kCacheKinds) {
    SCOPED_TRACE(kind.name);
    for_each_seed(8, [&](Random& random) {
      CacheSize size = random_size({kind}, random);
      size.rope = 0;
      check_a_write(kind, size, random, context());
    });
  }
}

TestCache random_cache(const CacheKind& kind, const CacheSize& size, Random& random) {
  TestCache cache(kind, random_float(random), size, random, true);
  for (int64_t slot = 0; slot < size.slots(); ++slot) cache.set_random_row(slot, random);
  return cache;
}

TEST_P(LatentCaches, AReadMatchesFloat64) {
  for (const CacheKind& kind : kCacheKinds) {
    SCOPED_TRACE(kind.name);
    for_each_seed(10, [&](Random& random) {
      const TestCache cache = random_cache(kind, random_size({kind}, random), random);
      const int64_t tokens = random.pick({0, 1, 9, 21});
      const std::vector<int64_t> slots = random_slots(tokens, cache.size, random);
      const DType type = random_float(random);
      const Array latent = random_output(type, {tokens, cache.size.latent}, random);
      const Array rope = random_output(type, {tokens, cache.size.rope}, random);
      run(cache_read, {cache, random_indices({tokens}, slots, random), type, latent, rope},
          context());
      for (const Array* part : {&latent, &rope}) {
        std::vector<int64_t> written;
        for (int64_t token = 0; token < tokens; ++token) {
          const std::vector<double> row = cache.row(slots[token]);
          ExactRow expected;
          for (int64_t d = 0; d < part->shape[1]; ++d) {
            const double value = row[d + (part == &rope ? cache.size.latent : 0)];
            expected.push_back({value, std::abs(value) / 10});
          }
          ASSERT_TRUE(row_is_close(*part, token, expected, written));
        }
        ASSERT_TRUE(part->only_wrote(written));
      }
    });
  }
}

TEST_P(LatentCaches, EveryEightBitCodeIsRead) {
  const Array one = Array(DType::fp32, {1}).fill(1);
  for (const DType type : kBytes) {
    const Array rows(type, {1, 1, 256});
    for (int code = 0; code < 256; ++code) *rows.address(code) = static_cast<std::byte>(code);
    const Array out(DType::fp32, {1, 256});
    run(cache_read,
        {{.latent = rows, .dequant_scale = one, .latent_dim = 256},
         indices({0}),
         DType::fp32,
         out,
         Array(DType::fp32, {1, 0})},
        context());
    for (int code = 0; code < 256; ++code) {
      const double expected = decode(type, code);
      EXPECT_TRUE(std::isnan(expected) ? std::isnan(out.get(code)) : out.get(code) == expected)
          << name_of(type) << " " << code;
    }
  }
}

std::vector<double> reordered(std::vector<double> row, const CacheSize& size, Reorder reorder) {
  const std::vector<double> given(row.begin() + size.latent, row.end());
  for (int64_t i = 0; reorder != Reorder::none && i < size.rope; ++i) {
    const int64_t as_halves = i % 2 == 0 ? i / 2 : (size.rope + i) / 2;
    const bool to_halves = reorder == Reorder::pairs_to_halves;
    row[size.latent + (to_halves ? as_halves : i)] = given[to_halves ? i : as_halves];
  }
  return row;
}

TEST_P(LatentCaches, AnyCacheConvertsToAnyOther) {
  for (const CacheKind& from : kCacheKinds) {
    for (const CacheKind& to : kCacheKinds) {
      SCOPED_TRACE(std::string(from.name) + " to " + to.name);
      for_each_seed(2, [&](Random& random) {
        CacheSize size = random_size({from, to}, random);
        const TestCache source = random_cache(from, {2, 3, size.latent, size.rope}, random);
        const TestCache target(to, random_float(random), size, random);
        const std::vector<int64_t> read = random_slots(11, source.size, random);
        const std::vector<int64_t> written = with_sure_winners(random_slots(11, size, random));
        const bool keeps_bytes = &from == &to && from.has_scales();
        const bool keeps_groups = from.has_scales() && to.has_scales() && from.latent == to.latent;
        const auto reorder = static_cast<Reorder>(keeps_bytes ? 0 : random.between(0, 2));
        run(cache_copy,
            {source, random_indices({11}, read, random), target,
             random_indices({11}, written, random), reorder},
            context());
        for (const auto& [slot, token] : last_tokens(written)) {
          const ExactRow expected = exact(reordered(source.row(read[token]), size, reorder));
          if (keeps_bytes && read[token] >= 0) {
            ASSERT_EQ(target.stored(slot), source.stored(read[token]));
          } else if (keeps_groups && read[token] >= 0) {  // Only the rotary types differ.
            for (int64_t group = 0; group < size.latent / 128; ++group)
              ASSERT_EQ(target.group_scale(slot, group), source.group_scale(read[token], group));
            ASSERT_TRUE(target.holds_values(slot, expected));
          } else {
            ASSERT_TRUE(target.holds(slot, expected));
          }
        }
        ASSERT_TRUE(target.only_wrote(written));
      });
    }
  }
}

// The slots are few, so most are both read and written.
TEST_P(LatentCaches, ACopyWithinACacheReadsEveryRowFirst) {
  for (const CacheKind& kind : kCacheKinds) {
    SCOPED_TRACE(kind.name);
    for_each_seed(3, [&](Random& random) {
      const CacheSize widths = random_size({kind}, random);
      const CacheSize size{3, 4, widths.latent, widths.rope};
      const TestCache cache(kind, random_float(random), size, random);
      std::vector<std::vector<std::byte>> before;
      for (int64_t slot = 0; slot < size.slots(); ++slot) {
        cache.set_random_row(slot, random);
        before.push_back(cache.stored(slot));
      }
      const int64_t tokens = random.pick({1, 9, 40});
      const std::vector<int64_t> read = random_slots(tokens, size, random);
      const std::vector<int64_t> written = with_sure_winners(random_slots(tokens, size, random));
      run_in_exact_workspace(CacheCopyArgs{cache, random_indices({tokens}, read, random), cache,
                                           random_indices({tokens}, written, random)},
                             context());
      const std::map<int64_t, int64_t> last = last_tokens(written);
      for (int64_t slot = 0; slot < size.slots(); ++slot) {
        const int64_t from = last.contains(slot) ? read[last.at(slot)] : slot;
        if (from >= 0) {
          ASSERT_EQ(cache.stored(slot), before[from]);
        } else {
          ASSERT_TRUE(cache.holds(slot, exact(std::vector<double>(size.width()))));
        }
      }
    });
  }
}

TEST_P(LatentCaches, ACopyBetweenLayoutsKeepsEvenANansBits) {
  Random random(0);
  const TestCache source(kind_named("nz"), DType::fp16, {2, 4, 32, 16}, random);
  const TestCache target(kind_named("rows"), DType::fp16, {3, 2, 32, 16}, random);
  source.fill_bytes(0x7d);  // a signalling NaN
  run(cache_copy, {source, indices({6}), target, indices({3})}, context());
  EXPECT_EQ(target.stored(3), source.stored(6));
}

TEST_P(LatentCachesOnCpu, TheLastTokenWinsOnSeveralThreads) {
  constexpr int64_t kTokens = 1600;
  Random random(1);
  const CacheSize size{4, 16, 256, 16};
  const TestCache source = random_cache(kind_named("rows"), size, random);
  const std::vector<int64_t> read = random_slots(kTokens, size, random);
  const std::vector<int64_t> written = random_slots(kTokens, size, random);
  const Array kv(DType::fp32, {kTokens, size.width()});
  cache_read({source, indices(read), DType::fp32, kv.slice(1, 0, 256), kv.slice(1, 256, 272)},
             context(3));
  const TestCache copied(kind_named("fp8_ds_mla"), DType::fp32, size, random);
  const TestCache direct(kind_named("int8_tiled"), DType::fp32, size, random);
  cache_copy({source, indices(read), copied, indices(written)}, context(3));
  cache_write({.cache = direct, .kv = kv, .slots = indices(written)}, context(3));
  for (const auto& [slot, token] : last_tokens(written)) {
    ASSERT_TRUE(copied.holds(slot, exact(source.row(read[token]))));
    ASSERT_TRUE(direct.holds(slot, exact(source.row(read[token]))));
  }
}

TEST_P(LatentCaches, GroupScalesAtTheirEdges) {
  Random random(0);
  const std::array<double, 6> largest = {0, 336, -448, 448 + 0x1p-15, 0x1p127, NAN};
  const CacheSize size{1, 1, 128 * std::ssize(largest), 0};
  const Array kv = Array(DType::fp32, {1, size.latent}).fill([&](int64_t d) {
    return d % 128 == 77 ? largest.at(d / 128) : 0;
  });
  for (const char* name : {"fp8_ds_mla", "int8_tiled"}) {
    const TestCache cache(kind_named(name), DType::fp32, size, random);
    run(cache_write, {.cache = cache, .kv = kv, .slots = indices({0})}, context());
    const std::array<double, 5> powers = {0x1p-13, 1, 1, 2, 0x1p119};
    const Array out(DType::fp32, kv.shape);
    run(cache_read, {cache, indices({0}), DType::fp32, out, Array(DType::fp32, {1, 0})}, context());
    for (int64_t group = 0; group < 5; ++group) {
      const double most = largest.at(group);
      EXPECT_FLOAT_EQ(cache.group_scale(0, group), cache.format == CacheFormat::fp8_ds_mla
                                                       ? powers.at(group)
                                                       : std::abs(most) / 127);
      EXPECT_EQ(out.get(group * 128), 0);
      EXPECT_NEAR(out.get(group * 128 + 77), most, std::abs(most) / 16);
    }
    EXPECT_TRUE(std::isnan(out.get(5 * 128 + 77)));
  }
}

TEST(LatentCacheRefusals, NameTheArgumentAndWriteNothing) {
  Random random(0);
  const TestCache cache(kind_named("fp8_ds_mla"), DType::bf16, {2, 4}, random);
  const Array kv = Array(DType::bf16, {2, 576}).fill(1);
  const Array table = Array(DType::bf16, {5, 64}).fill(1);
  const Array slots = indices({1, 2});
  const auto refused = [&](ErrorKind kind, const std::function<void(CacheWriteArgs&)>& change) {
    CacheWriteArgs args{
        .cache = cache, .kv = kv, .cos = table, .sin = table, .slots = slots, .positions = slots};
    change(args);
    return refusal(kind, [&] { cache_write(args); });
  };
  const Array beyond = indices({0, 8});
  EXPECT_EQ(refused(ErrorKind::index, [&](auto& args) { args.slots = beyond; }),
            "[cache_write] slots: expected values below 8, the cache's slots, got 8 at position 1");
  EXPECT_EQ(refused(ErrorKind::index, [&](auto& args) { args.positions = beyond; }),
            "[cache_write] positions: expected one of the 5 rows of cos, got 8 at position 1");
  EXPECT_EQ(
      refused(ErrorKind::value, [](auto& args) { args.cache.latent_dim = 500; }),
      "[cache_write] cache_latent_dim: expected a multiple of 128 for format fp8_ds_mla, got 500");
  EXPECT_EQ(refused(ErrorKind::value, [](auto& args) { args.cache.latent_dim = 640; }),
            "[cache_write] cache_latent: expected rows of 660 + 2 * Dk bytes for format "
            "fp8_ds_mla, got 656");
  EXPECT_EQ(refused(ErrorKind::value, [](auto& args) { args.cache.layout = PageLayout::nz; }),
            "[cache_write] cache_layout: expected nd for format fp8_ds_mla, got nz");
  EXPECT_EQ(refused(ErrorKind::value, [](auto& args) { args.sin = {}; }),
            "[cache_write] sin: expected a tensor, as cos is given, got none");
  LatentCache first_page = cache;
  first_page.latent = cache.latent.slice(0, 0, 1);
  EXPECT_EQ(
      refusal(ErrorKind::value, [&] { cache_copy({first_page, slots, cache, slots}); }),
      "[cache_copy] target_latent: expected no byte shared with source_latent, got an overlap");
  EXPECT_TRUE(cache.only_wrote({}));
}

}  // namespace
}  // namespace latentops::test
