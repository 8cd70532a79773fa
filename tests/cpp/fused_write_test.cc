#include <algorithm>
#include <numeric>

#include "write_case.h"

namespace latentops::test {
namespace {

constexpr std::array kModes = {CacheMode::norm,  CacheMode::pa,          CacheMode::pa_bnsd,
                               CacheMode::pa_nz, CacheMode::pa_blk_bnsd, CacheMode::pa_blk_nz};

WriteShape random_shape(CacheMode mode, DType type, DType stored, Random& random) {
  const bool nz = mode == CacheMode::pa_nz || mode == CacheMode::pa_blk_nz;
  const bool whole_chunks = nz || random.one_in(2);
  WriteShape shape{.type = type, .key_type = stored, .latent_type = stored, .mode = mode};
  if (random.one_in(3)) (random.one_in(2) ? shape.key_type : shape.latent_type) = type;
  shape.batches = random.pick({1, 1, 2, 9});
  shape.heads = random.pick({1, 1, 3});
  shape.length = shape.batches == 9 ? random.between(1, 2) : random.pick({1, 4, 9, 21, 41});
  shape.latent = whole_chunks ? random.pick({32, 64, 96, 128, 256}) : random.between(0, 150);
  shape.rotary = whole_chunks ? random.pick({0, 32, 64, 64, 128}) : 2 * random.between(0, 40);
  shape.pages = random.between(1, 5);
  shape.page_size = random.pick({1, 3, 4, 16, 17});
  if (random.one_in(4))
    shape.key_with_v = shape.rotary + (whole_chunks ? 64 : random.between(0, 70));
  shape.outputs = random.one_in(3);
  return shape;
}

using FusedWrite = OnBackend;
LATENTOPS_ON_EACH_BACKEND(FusedWrite);
using FusedWriteOnCpu = FusedWrite;
LATENTOPS_ON_EACH_ISA(FusedWriteOnCpu);

TEST_P(FusedWrite, MatchesFloat64InEveryModeAndType) {
  for (const CacheMode mode : kModes) {
    for (const DType type : kFloats) {
      for (const DType stored : {type, kBytes[0], kBytes[1], kBytes[2]}) {
        for_each_seed(20, [&](Random& random) {
          const WriteCase write(random_shape(mode, type, stored, random), random, true);
          set_streaming(random.pick({"always", "never"}));
          write.run(context());
          write.check();
        });
      }
    }
  }
}

// A cache's alignment picks among three kinds of store.
TEST_P(FusedWrite, StreamsAtAnyAlignment) {
  set_streaming("always");
  Random random(1);
  for (const CacheMode mode : {CacheMode::pa, CacheMode::pa_nz}) {
    for (const int64_t shift : {0, 2, 16, 32}) {
      WriteCase write({.mode = mode, .length = 13, .latent = 128}, random);
      write.run(context());
      write.check();
      const Array shifted(DType::int8, {write.latent.cache.elements() * 2 + 64});
      KvRmsNormRopeCacheArgs args = write.args();
      args.c_kv_cache.data = shifted.address(shift);
      run(kv_rmsnorm_rope_cache, args, context());
      EXPECT_TRUE(std::ranges::equal(write.latent.cache.bytes(),
                                     std::span(shifted.address(shift), shifted.elements() - 64)));
    }
  }
}

TEST_P(FusedWriteOnCpu, LastTokenWinsOnAnyNumberOfThreads) {
  for_each_seed(6, [&](Random& random) {
    // A cache of 100,000 slots is too large for the exact filter of repeats, which then hashes.
    const bool hashed = random.one_in(3);
    WriteCase write({.type = DType::fp32,
                     .mode = kModes[random.between(hashed ? 1 : 0, 5)],
                     .batches = 2,
                     .length = 600,
                     .latent = 128,
                     .rotary = 16,
                     .pages = hashed ? 6000 : 50,
                     .outputs = random.one_in(2)},
                    random);
    write.run(context());
    write.check();
    const auto expected =
        std::array{write.key.cache.bytes(), write.latent.cache.bytes(), write.latent.out.bytes()};
    for (const int threads : {2, 3}) {
      for (const Array& array : {write.key.cache, write.latent.cache, write.latent.out})
        array.reset();
      write.run(context(threads));
      EXPECT_TRUE(expected == (std::array{write.key.cache.bytes(), write.latent.cache.bytes(),
                                          write.latent.out.bytes()}));
    }
  });
}

TEST_P(FusedWrite, ATokenHasTheSameBitsAloneAndInABatchAtAnyPageSize) {
  for (const DType type : kFloats) {
    for (const DType stored : {type, DType::int8, DType::fp8_e4m3fn}) {
      Random random(2);
      WriteCase write(
          {.type = type, .key_type = stored, .latent_type = stored, .length = 45, .outputs = true},
          random);
      std::vector<int64_t> slots(45);
      std::iota(slots.begin(), slots.end(), 3);
      write.set_index(slots);
      write.run(context());
      const auto expected =
          std::array{write.key.cache.bytes(), write.latent.cache.bytes(), write.latent.out.bytes()};
      for (const Array& array : {write.key.cache, write.latent.cache, write.latent.out})
        array.reset();
      for (int64_t token = 0; token < 45; ++token) {
        KvRmsNormRopeCacheArgs one = write.args();
        for (Tensor* rows : {&one.kv, &one.cos, &one.sin, &one.k_rope, &one.c_kv})
          *rows = rows->slice(2, token, token + 1);
        one.index = one.index.slice(0, token, token + 1);
        for (Tensor* cache : {&one.k_cache, &one.c_kv_cache})
          *cache = Tensor(cache->data, stored, {64, 1, 1, cache->shape[3]});
        run(kv_rmsnorm_rope_cache, one, context());
      }
      EXPECT_TRUE(expected == (std::array{write.key.cache.bytes(), write.latent.cache.bytes(),
                                          write.latent.out.bytes()}));
    }
  }
}

using NormRopeReshape = OnBackend;
LATENTOPS_ON_EACH_BACKEND(NormRopeReshape);

TEST_P(NormRopeReshape, MatchesFloat64) {
  for_each_seed(150, [&](Random& random) {
    const DType type = kFloats[random.between(0, 2)];
    const int64_t tokens = random.between(0, 40);
    const int64_t latent = random.pick({0, 7, 64, 129, 512});
    const int64_t rotary = random.pick({0, 2, 12, 64, 96});
    int64_t coeff = 2 * random.between(1, 48);
    while (rotary % coeff != 0) coeff -= 2;
    const Array x = random_array(type, {tokens, 1, latent}, random);
    const Array gamma = random_array(random.pick({type, DType::fp32}), {latent}, random);
    const Array key = random_array(type, {tokens, rotary}, random);
    const Array cos = random_array(random.pick({type, DType::fp32}), {tokens, rotary}, random);
    const Array sin = random_array(random.pick({type, DType::fp32}), {tokens, rotary}, random);
    const Array cache(type, {6, 7, 1, latent + rotary},
                      random.pick({Spacing::dense, Spacing::gaps}), random);
    std::vector<int64_t> slots(tokens);
    for (int64_t t = 0; t < tokens; ++t) slots[t] = random.one_in(9) ? -1 : t * 5 % 42;
    set_streaming(random.pick({"always", "never"}));
    run(norm_rope_reshape,
        {x, gamma, key, cos, sin, indices(slots), cache, {.epsilon = 1e-6, .rotary_coeff = coeff}},
        context());

    std::vector<int64_t> written;
    for (int64_t t = 0; t < tokens; ++t) {
      if (slots[t] < 0) continue;
      ExactRow row = exact_norm(x.row(t), gamma.row(0), 1e-6);
      const ExactRow rotated = exact_rope(exact(key.row(t)), cos.row(t), sin.row(t),
                                          RopeStyle::halves, 2 * rotary / coeff);
      row.insert(row.end(), rotated.begin(), rotated.end());
      ASSERT_TRUE(row_is_close(cache, slots[t], row, written));
    }
    EXPECT_TRUE(cache.only_wrote(written));
  });
}

}  // namespace
}  // namespace latentops::test
