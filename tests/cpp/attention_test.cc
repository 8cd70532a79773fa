// attention and merge_attention.
#include <cmath>
#include <limits>

#include "exact_attention.h"
#include "test_cache.h"

namespace latentops::test {
namespace {

class Attention : public OnBackend {};
LATENTOPS_ON_EACH_ISA(Attention);

struct Call {
  Array q;
  Array k;
  Array v;
  bool causal = false;
  Array mask{};
  double scale = kNotGiven;
  Array sinks{};
  int64_t window = kNoWindow;

  double term(std::array<int64_t, 4> at) const {
    const int64_t behind = k.shape[1] - q.shape[1] + at[2] - at[3];
    if ((causal && behind < 0) || (window != kNoWindow && behind >= window)) return -kInf;
    if (!mask) return 0;
    int64_t position = 0;
    for (int axis = -mask.rank(); axis < 0; ++axis)
      position = position * mask.shape[axis] + at.at(4 + axis) % mask.shape[axis];
    if (mask.dtype != DType::boolean) return mask.get(position);
    return mask.code(position) != 0 ? 0 : -kInf;
  }

  ExactAttention exact() const {
    const int64_t heads = q.shape[2];
    const int64_t group = heads / k.shape[2];
    std::vector<Values> keys;
    std::vector<Values> values;
    for (int64_t row = 0; row < k.elements() / k.shape[3]; ++row) {
      keys.push_back(k.row(row));
      values.push_back(v.row(row));
    }
    ExactAttention expected;
    for (int64_t row = 0; row < q.elements() / q.shape[3]; ++row) {
      const int64_t b = row / heads / q.shape[1];
      const Values query = q.row(row);
      Values scores;
      std::vector<const Values*> seen;
      for (int64_t j = 0; j < k.shape[1]; ++j) {
        const int64_t key = (b * k.shape[1] + j) * k.shape[2] + row % heads / group;
        const double added = term({b, row % heads, row / heads % q.shape[1], j});
        const double factor = std::isnan(scale) ? 1 / std::sqrt(q.shape[3]) : scale;
        scores.push_back(added == -kInf ? added : factor * dot(query, keys[key]) + added);
        seen.push_back(&values[key]);
      }
      expected.add(scores, seen, v.shape[3], sink_of(sinks, row % heads));
    }
    return expected;
  }

  testing::AssertionResult is_right(Random& random, const Context& context) const {
    const Dims& shape = q.shape;
    const Array out = random_output(q.dtype, {shape[0], shape[1], shape[2], v.shape[3]}, random);
    const Array lse = random.one_in(3)
                          ? Array()
                          : random_output(DType::fp32, {shape[0], shape[1], shape[2]}, random);
    run_in_exact_workspace(AttentionArgs{q, k, v, scale, causal, mask, static_cast<bool>(lse), out,
                                         lse, sinks, window},
                           context);
    return exact().matches(out, lse);
  }
};

Array random_mask(const Dims& scores, Random& random) {
  std::vector<int64_t> sizes(scores.end() - random.between(0, 4), scores.end());
  for (int64_t& size : sizes) size = random.one_in(3) ? 1 : size;
  const DType type =
      random.pick({DType::boolean, DType::boolean, DType::fp16, DType::bf16, DType::fp32});
  const Array mask(type, Dims(sizes),
                   random.pick({Spacing::dense, Spacing::gaps, Spacing::everywhere}), random);
  const int64_t rarity = random.pick({2, 5, 100});
  const bool mostly_hidden = random.one_in(3);
  return mask.fill([&](int64_t) {
    const bool hidden = random.one_in(rarity) != mostly_hidden;
    if (type == DType::boolean) return hidden ? 0.0 : random.pick({1.0, 255.0});
    return hidden ? -kInf : random.real(-1, 1);
  });
}

TEST_P(Attention, MatchesFloat64) {
  for_each_seed(90, [&](Random& random) {
    const DType type = kFloats.at(random.between(0, 2));
    const int64_t batches = random.between(1, 2);
    const int64_t key_heads = random.between(1, 2);
    const int64_t heads = key_heads * random.pick({1, 1, 3});
    const int64_t queries = random.pick({1, 1, 2, 7, 19, 50, 135});
    const int64_t keys = random.pick({0, 1, 5, 77, 97, queries > 2 ? 110 : 1100});
    const int64_t depth = queries > 20 ? random.pick({3, 8}) : random.pick({1, 15, 40, 64});
    Call call{
        unit_array(type, {batches, queries, heads, depth}, random),
        unit_array(type, {batches, keys, key_heads, depth}, random),
        unit_array(type, {batches, keys, key_heads, random.pick({depth, int64_t{13}})}, random),
        random.one_in(2)};
    if (random.one_in(2)) call.mask = random_mask({batches, heads, queries, keys}, random);
    if (random.one_in(4)) call.scale = random.pick({0.0, -0.1});
    ASSERT_TRUE(call.is_right(random, context(2)));
  });
}

// [B, N, H, D] as a view of [B, H, N, D].
Array heads_first(const Array& rows) {
  const Dims& shape = rows.shape;
  Array copy(rows.dtype, shape);
  copy.strides[1] = shape[3];
  copy.strides[2] = shape[1] * shape[3];
  return copy.fill([&](int64_t i) { return rows.get(i); });
}

// Few queries for each of many key heads, which share tasks.
Call random_decode(Random& random, int64_t batches, int64_t keys) {
  const DType type = kFloats.at(random.between(0, 2));
  const int64_t key_heads = keys > 200 ? random.pick({3, 8}) : random.pick({1, 2, 5, 8, 33});
  const int64_t heads = key_heads * random.pick({1, 1, 2, 3, 4, 7, 8, 11, 16});
  const int64_t queries = random.pick({1, 1, 1, 2, 3});
  const int64_t depth = keys > 200 ? 32 : random.pick({8, 20, 80, 128, 160});
  Call call{unit_array(type, {batches, queries, heads, depth}, random),
            unit_array(type, {batches, keys, key_heads, depth}, random),
            unit_array(type, {batches, keys, key_heads, random.pick({depth, depth, int64_t{48}})},
                       random),
            random.one_in(2)};
  if (random.one_in(3)) call.mask = random_mask({1, heads, queries, keys}, random);
  return call;
}

TEST_P(Attention, GroupedQueryDecodeMatchesFloat64) {
  for_each_seed(30, [&](Random& random) {
    Call call = random_decode(random, random.between(1, 2), random.pick({1, 2, 31, 33, 70}));
    if (random.one_in(2)) call.k = heads_first(call.k), call.v = heads_first(call.v);
    ASSERT_TRUE(call.is_right(random, context(2)));
  });
}

// Fills the keys and values that no query of their key head sees with NaN.
void spoil_unseen(const Call& call) {
  const int64_t group = call.q.shape[2] / call.k.shape[2];
  for (int64_t row = 0; row < call.k.elements() / call.k.shape[3]; ++row) {
    const int64_t key = row / call.k.shape[2];
    bool is_seen = false;
    for (int64_t i = 0; i < group * call.q.shape[1]; ++i) {
      const int64_t head = row % call.k.shape[2] * group + i % group;
      is_seen |=
          call.term({key / call.k.shape[1], head, i / group, key % call.k.shape[1]}) != -kInf;
    }
    for (const Array* each : {&call.k, &call.v}) {
      for (int64_t d = 0; !is_seen && d < each->shape[3]; ++d)
        each->set(row * each->shape[3] + d, NAN);
    }
  }
}

TEST_P(Attention, SinksAndWindowsMatchFloat64) {
  for_each_seed(60, [&](Random& random) {
    Call call = random_decode(random, 1, random.pick({1, 31, 70, 900}));
    if (random.one_in(2)) {
      const DType type = call.q.dtype;
      const int64_t heads = random.pick({1, 3});
      const int64_t queries = random.pick({7, 50, 135, 600 / static_cast<int>(heads)});
      const int64_t keys = queries + random.pick({-3, 0, 0, 110});
      call = {unit_array(type, {1, queries, heads, 8}, random),
              unit_array(type, {1, keys, 1, 8}, random), unit_array(type, {1, keys, 1, 5}, random)};
      if (random.one_in(2)) call.mask = random_mask({1, heads, queries, keys}, random);
    }
    call.causal = true;
    call.window = random.pick({1, 2, 17, 96, 100, 800});
    call.sinks = random_sinks(call.q.shape[2], random);
    spoil_unseen(call);
    ASSERT_TRUE(call.is_right(random, context(3)));
  });
}

// For a call with two sequences.
void expect_the_same_bits_everywhere(const Call& call, bool is_reference) {
  const auto last_sequence = [&](const Tensor& k, const Tensor& v, int64_t first, int threads) {
    const Dims& shape = call.q.shape;
    const Array out(call.q.dtype, {2, shape[1], shape[2], v.shape[3]});
    const Array lse(DType::fp32, {2, shape[1], shape[2]});
    const auto batch = [&](const Tensor& all) { return all.slice(0, first, 2); };
    CountingPool pool;
    Context own = pool.context(threads);
    own.reference = is_reference;
    attention({batch(call.q), batch(k), batch(v), kNotGiven, call.causal, call.mask, true,
               batch(out), batch(lse), call.sinks, call.window},
              own);
    std::vector<uint32_t> codes;
    for (const Array* result : {&out, &lse}) {
      for (int64_t i = result->elements() / 2; i < result->elements(); ++i)
        codes.push_back(result->code(i));
    }
    return codes;
  };
  const std::vector<uint32_t> alone = last_sequence(call.k, call.v, 1, 1);
  EXPECT_EQ(last_sequence(call.k, call.v, 0, 2), alone);
  EXPECT_EQ(last_sequence(call.k, call.v, 1, 16), alone);
  EXPECT_EQ(last_sequence(heads_first(call.k), heads_first(call.v), 0, 3), alone);
}

TEST_P(Attention, GroupedQueryDecodeHasTheSameBitsInAnyBatchAndLayoutOnAnyThreads) {
  for_each_seed(5, [&](Random& random) {
    expect_the_same_bits_everywhere(random_decode(random, 2, context().reference ? 201 : 800),
                                    context().reference);
  });
}

TEST_P(Attention, WindowsHaveTheSameBitsOnAnyThreads) {
  Random random(0);
  const int64_t tokens = context().reference ? 40 : 700;
  Call call{unit_array(DType::bf16, {2, tokens, 1, 64}, random),
            unit_array(DType::bf16, {2, tokens + 9, 1, 64}, random),
            unit_array(DType::bf16, {2, tokens + 9, 1, 64}, random), true};
  call.window = tokens / 3;
  expect_the_same_bits_everywhere(call, context().reference);
}

// These take their keys in smaller blocks than any other call does.
TEST_P(Attention, WideHalfPrecisionHeadsWithFewQueriesAreRightAndKeepTheirBits) {
  Random random(0);
  const int64_t keys = context().reference ? 51 : 803;
  for (const auto& [type, group] : {std::pair{DType::bf16, 1}, {DType::fp16, 3}}) {
    Call call{unit_array(type, {2, 1, int64_t{3} * group, 128}, random),
              unit_array(type, {2, keys, 3, 128}, random),
              unit_array(type, {2, keys, 3, 112}, random)};
    expect_the_same_bits_everywhere(call, context().reference);
    EXPECT_TRUE(call.is_right(random, context(2)));
  }
}

TEST_P(Attention, AValueMayBeNanForOneKeyHeadWhoseMaskHidesIt) {
  Random random(0);
  for (const DType type : kFloats) {
    Call call{unit_array(type, {1, 1, 6, 16}, random), unit_array(type, {1, 40, 3, 16}, random),
              unit_array(type, {1, 40, 3, 16}, random)};
    const auto is_hidden = [](int64_t key, int64_t key_head) {
      return key_head == 1 && (key == 3 || key >= 32);
    };
    call.mask = Array(DType::boolean, {6, 1, 40}).fill([&](int64_t i) {
      return is_hidden(i % 40, i / 80) ? 0 : 1;
    });
    for (const Array* rows : {&call.k, &call.v})
      rows->fill([&](int64_t i) { return is_hidden(i / 48, i / 16 % 3) ? NAN : rows->get(i); });
    EXPECT_TRUE(call.is_right(random, context()));
  }
}

TEST_P(Attention, ScalesOfAnySizeAreSafe) {
  for (const double scale : {1e-30, 1e-15, 1e15, 1e30}) {
    Random random(0);
    Call call{unit_array(DType::fp32, {1, 5, 1, 8}, random),
              unit_array(DType::fp32, {1, 9, 1, 8}, random),
              unit_array(DType::fp32, {1, 9, 1, 8}, random),
              true,
              {},
              scale};
    call.q.fill([&](int64_t i) { return call.q.get(i) / scale / 4; });
    EXPECT_TRUE(call.is_right(random, context()));
  }
}

TEST_P(Attention, TheWidthsOfMlaPrefill) {
  Random random(0);
  for (const DType type : kFloats) {
    const Call call{unit_array(type, {1, 40, 1, 192}, random),
                    unit_array(type, {1, 100, 1, 192}, random),
                    unit_array(type, {1, 100, 1, 128}, random), true};
    EXPECT_TRUE(call.is_right(random, context()));
  }
}

TEST_P(Attention, SeveralBlocksOfQueriesOverSeveralParts) {
  Random random(0);
  const int64_t keys = GetParam() == "reference" ? 100 : 900;
  for (const DType type : {DType::bf16, DType::fp32}) {
    Call call{unit_array(type, {1, 190, 3, 4}, random), unit_array(type, {1, keys, 1, 4}, random),
              unit_array(type, {1, keys, 1, 6}, random), true};
    const Dims shape = type == DType::bf16 ? Dims{190, keys} : Dims{keys};
    call.mask =
        Array(DType::boolean, shape).fill([&](int64_t) { return random.one_in(3) ? 0 : 1; });
    EXPECT_TRUE(call.is_right(random, context(2)));
  }
}

TEST_P(Attention, AKeyThatCausalAndTheMaskHideBetweenThemMayBeNan) {
  Random random(0);
  Call call{unit_array(DType::fp32, {1, 3, 1, 1}, random),
            unit_array(DType::fp32, {1, 3, 1, 1}, random),
            unit_array(DType::fp32, {1, 3, 1, 1}, random), true};
  call.v.set(2, NAN);
  call.mask = Array(DType::boolean, {3, 3}).fill([](int64_t i) { return i < 8 ? 1 : 0; });
  EXPECT_TRUE(call.is_right(random, context()));
}

TEST_P(Attention, MaskedPaddingMayHoldNan) {
  Random random(0);
  for (const DType type : kFloats) {
    for (const int64_t queries : {1, 40}) {
      Call call{unit_array(type, {1, queries, 1, 8}, random),
                unit_array(type, {1, 300, 1, 8}, random), unit_array(type, {1, 300, 1, 8}, random)};
      const auto is_padding = [](int64_t key) { return key < 101 || key % 7 == 0; };
      call.mask =
          Array(DType::boolean, {300}).fill([&](int64_t key) { return is_padding(key) ? 0 : 1; });
      for (const Array* rows : {&call.k, &call.v})
        rows->fill([&](int64_t i) { return is_padding(i / 8) ? NAN : rows->get(i); });
      EXPECT_TRUE(call.is_right(random, context()));
    }
  }
}

TEST_P(Attention, ScoresOfAnySizeAreSafe) {
  const Array q = Array(DType::fp32, {1, 1, 1, 1}).fill(1);
  const Array v = Array(DType::fp32, {1, 200, 1, 1}).fill([](int64_t key) { return key; });
  const Array out(DType::fp32, q.shape);
  for (const double size : {1e3, 1e30}) {
    const Array k =
        Array(DType::fp32, v.shape).fill([&](int64_t key) { return key == 150 ? size : -size; });
    attention({.q = q, .k = k, .v = v, .out = out}, context());
    EXPECT_EQ(out.get(0), 150);
  }
  // Frameworks write "masked" as the lowest finite number. A row of those is uniform there too.
  const Array lowest = Array(DType::fp32, {1}).fill(std::numeric_limits<float>::lowest());
  attention({.q = q, .k = v, .v = v, .mask = lowest, .out = out}, context());
  EXPECT_NEAR(out.get(0), 99.5, 1e-4);
}

TEST_P(Attention, ANanInAVisibleKeyShows) {
  Random random(0);
  for (const DType type : kFloats) {
    const Array k = unit_array(type, {1, 120, 1, 4}, random);
    k.set(13, NAN);
    const Array out(type, {1, 1, 1, 4});
    attention({.q = unit_array(type, out.shape, random),
               .k = k,
               .v = unit_array(type, k.shape, random),
               .out = out},
              context());
    EXPECT_TRUE(std::isnan(out.get(0)));
  }
}

using Merging = OnBackend;
LATENTOPS_ON_EACH_BACKEND(Merging);

TEST_P(Merging, MatchesFloat64AtAnySizeOfLse) {
  for_each_seed(40, [&](Random& random) {
    const DType type = kFloats.at(random.between(0, 2));
    const Dims shape = {random.between(0, 5), random.between(0, 4), random.between(1, 3),
                        random.pick({1, 33, 128})};
    const int64_t rows = shape[1] * shape[2];
    const double centre = random.pick({0.0, 500.0, -500.0});
    const Array lses = random_array(DType::fp32, {shape[0], shape[1], shape[2]}, random);
    lses.fill([&](int64_t i) { return random.one_in(3) ? -kInf : centre + lses.get(i); });
    const Array outs = unit_array(type, shape, random);
    outs.fill([&](int64_t i) { return lses.get(i / shape[3]) == -kInf ? NAN : outs.get(i); });
    const Array out = random_output(type, {shape[1], shape[2], shape[3]}, random);
    const Array lse = random_output(DType::fp32, {shape[1], shape[2]}, random);
    const Array sinks = random_sinks(shape[2], random);
    if (sinks) sinks.fill([&](int64_t i) { return centre + sinks.get(i); });
    run_in_exact_workspace(MergeAttentionArgs{outs, lses, out, lse, sinks}, context(2));

    ExactAttention expected;
    for (int64_t row = 0; row < rows; ++row) {
      Values scores;
      std::vector<Values> parts(shape[0]);
      std::vector<const Values*> seen;
      for (int64_t part = 0; part < shape[0]; ++part) {
        scores.push_back(lses.get(part * rows + row));
        parts[part] = outs.row(part * rows + row);
        seen.push_back(&parts[part]);
      }
      expected.add(scores, seen, shape[3], sink_of(sinks, row % shape[2]));
    }
    ASSERT_TRUE(expected.matches(out, lse));
  });
}

TEST_P(Merging, AtTheEndsOfFp32) {
  const Array outs = Array(DType::fp32, {2, 1, 1, 1}).fill([](int64_t part) { return part + 1; });
  const Array out(DType::fp32, {1, 1, 1});
  const Array lse(DType::fp32, {1, 1});
  const std::vector<std::array<double, 4>> cases = {{0x1p127, 0x1p127, 1.5, 0x1p127},
                                                    {-0x1p127, 0x1p127, 2, 0x1p127},
                                                    {-0x1p127, -kInf, 1, -0x1p127},
                                                    // FlashMLA marks an empty part with +infinity.
                                                    {kInf, 3, 2, 3},
                                                    {kInf, -kInf, 0, -kInf},
                                                    {kInf, kInf, 0, -kInf}};
  for (const auto& each : cases) {
    run(merge_attention,
        {outs, Array(DType::fp32, {2, 1, 1}).fill([&](int64_t i) { return each.at(i); }), out, lse},
        context());
    EXPECT_EQ(out.get(0), each[2]);
    EXPECT_EQ(lse.get(0), each[3]);
  }
}

}  // namespace
}  // namespace latentops::test
