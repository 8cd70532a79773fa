// Inputs of the kinds that have broken other libraries' cache kernels.
#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "cpu/features.h"
#include "write_case.h"

namespace latentops::test {
namespace {

class HardCase : public OnBackend {
 protected:
  // The write of `write`'s tokens into the two halves of 576-wide rows.
  static void write_rows(const WriteCase& write, const Tensor& rows) {
    KvRmsNormRopeCacheArgs args = write.args();
    args.c_kv_cache = rows.slice(3, 0, 512);
    args.k_cache = rows.slice(3, 512, 576);
    run(kv_rmsnorm_rope_cache, args, context());
  }

  // Whether 576 values at `row` are what the plain write put in `slot`.
  static bool holds(const std::byte* row, const WriteCase& write, int64_t slot) {
    return std::memcmp(row, write.latent.cache.address(slot * 512), 1024) == 0 &&
           std::memcmp(row + 1024, write.key.cache.address(slot * 64), 128) == 0;
  }

  Random random_{7};
};
LATENTOPS_ON_EACH_BACKEND(HardCase);
using HardCaseOnCpu = HardCase;
LATENTOPS_ON_EACH_ISA(HardCaseOnCpu);

TEST_P(HardCaseOnCpu, OffsetsBeyond32Bits) {
  constexpr int64_t kPages = 58'255;
  constexpr size_t kSize = kPages * 128 * 1152;
  void* memory =
      mmap(nullptr, kSize, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(memory, MAP_FAILED);
  // Only the two rows' neighbourhoods may be touched at all.
  const std::vector<int64_t> slots = {3'728'271, 7'456'541};
  const auto row = [&](int64_t slot) { return static_cast<std::byte*>(memory) + slot * 1152; };
  for (const int64_t slot : slots) {
    constexpr int64_t kLargestPage = 65536;
    ASSERT_EQ(mprotect(static_cast<std::byte*>(memory) + slot * 1152 / kLargestPage * kLargestPage,
                       kLargestPage, PROT_READ | PROT_WRITE),
              0);
  }
  WriteCase write({.length = 2}, random_);
  write.set_index({0, 1});
  write.run(context());
  write.check();
  write.set_index(slots);
  write_rows(write, Tensor(memory, DType::bf16, {kPages, 128, 1, 576}));
  EXPECT_TRUE(holds(row(slots[0]), write, 0));
  EXPECT_TRUE(holds(row(slots[1]), write, 1));
  munmap(memory, kSize);
}

TEST_P(HardCase, PaddingIsNotWritten) {
  WriteCase write({.length = 4}, random_);
  write.set_index({5, -1, 6, -1});
  for (int64_t d = 0; d < 576; ++d)
    write.kv.set(576 + d, NAN), write.kv.set(3 * int64_t{576} + d, NAN);
  write.run(context());
  write.check();
}

TEST_P(HardCase, LengthsThatDisagree) {
  WriteCase write({}, random_);
  KvRmsNormRopeCacheArgs args = write.args();
  args.cos = args.cos.slice(2, 0, 5);
  EXPECT_EQ(refusal(ErrorKind::value, [&] { run(kv_rmsnorm_rope_cache, args, context()); }),
            "[kv_rmsnorm_rope_cache] cos: expected shape [1, 1, 8, 64] (or 1 on any axis but the "
            "last), got [1, 1, 5, 64]");
  write.set_index({0, 1, 2, 3, 4, 5, 6, 7, 8});
  EXPECT_EQ(refusal(ErrorKind::value, [&] { write.run(context()); }),
            "[kv_rmsnorm_rope_cache] index: expected 8 elements, one for each token, got 9");
  write.expect_untouched();
}

TEST_P(HardCase, AViewIsNotReadAsDense) {
  WriteCase write({.batches = 3, .length = 1}, random_);
  write.set_index({0, 1, 2});
  write.run(context());
  const Array wide(DType::bf16, {3, 1, 1, 2112});
  wide.fill([&](int64_t i) {
    return i % 2112 < 1536 ? NAN : write.kv.get(i / 2112 * 576 + i % 2112 - 1536);
  });
  static_cast<Tensor&>(write.kv) = wide.slice(3, 1536, 2112);
  const Array rows(DType::bf16, {1, 3, 1, 576});
  write_rows(write, rows);
  for (int64_t slot = 0; slot < 3; ++slot)
    EXPECT_TRUE(holds(rows.address(slot * 576), write, slot));
}

TEST_P(HardCase, GapsBetweenPages) {
  WriteCase write({.length = 3}, random_);
  write.set_index({15, 16, 63});
  write.run(context());
  const Array pool(DType::bf16, {4, 2, 16, 576});
  write_rows(write, Tensor(pool.address(int64_t{16} * 576), DType::bf16, {4, 16, 1, 576},
                           {int64_t{32} * 576, 576, 576, 1}));
  std::vector<int64_t> written;
  for (const int64_t slot : write.index_values) {
    const int64_t first = (slot / 16 * 32 + 16 + slot % 16) * 576;
    EXPECT_TRUE(holds(pool.address(first), write, slot));
    for (int64_t d = 0; d < 576; ++d) written.push_back(first + d);
  }
  EXPECT_TRUE(pool.only_wrote(written));
}

TEST_P(HardCase, NzAddressing) {
  WriteCase write({.type = DType::fp16, .mode = CacheMode::pa_nz, .length = 3, .outputs = true},
                  random_);
  write.set_index({5, 40, 17});
  write.run(context());
  write.check();
  for (int64_t token = 0; token < 3; ++token) {
    const int64_t slot = write.index_values[token];
    for (int64_t d = 0; d < 512; ++d) {
      ASSERT_EQ(write.latent.cache.code(slot / 16 * 8192 + d / 16 * 256 + slot % 16 * 16 + d % 16),
                write.latent.out.code(token * 512 + d));
    }
  }
}

TEST_P(HardCase, EmptyBatch) {
  for (int mode = 0; mode < 6; ++mode) {
    for (const auto& [batches, length] : {std::pair{0, 1}, std::pair{2, 0}}) {
      const WriteCase write(
          {.mode = CacheMode{mode}, .batches = batches, .length = length, .outputs = true},
          random_);
      ASSERT_EQ(write.kv.data, nullptr);
      write.run(context());
      write.expect_untouched();
      EXPECT_EQ(output_specs(write.args())[1].shape, (Dims{batches, 1, length, 512}));
    }
  }
}

TEST_P(HardCase, SumOfSquaresOverflows) {
  for (const auto& [type, value] : {std::pair{DType::fp16, 300.0}, std::pair{DType::bf16, 1e18}}) {
    WriteCase write({.type = type, .length = 9}, random_);
    write.set_index({0, 1, 2, 3, 4, 5, 6, 7, 8});
    write.kv.fill(value);
    write.gamma.fill(1);
    write.run(context());
    for (int64_t slot = 0; slot < 9; ++slot)
      EXPECT_EQ(write.latent.cache.row(slot), std::vector(512, 1.0));
  }
}

TEST_P(HardCase, OddSizes) {
  for (const auto& [latent, rotary] : {std::pair{256, 32}, std::pair{512, 0}, std::pair{513, 2}}) {
    for (const int64_t heads : {1, 12, 20, 40}) {
      const WriteCase write({.heads = heads,
                             .length = 5,
                             .latent = latent,
                             .rotary = rotary,
                             .pages = 2,
                             .page_size = 3},
                            random_);
      write.run(context());
      write.check();
    }
  }
}

TEST_P(HardCase, TwoCachesInOneBuffer) {
  const WriteCase write({}, random_);
  const Array rows(DType::bf16, {4, 16, 1, 576});
  KvRmsNormRopeCacheArgs args = write.args();
  args.c_kv_cache = rows.slice(3, 0, 512);
  args.k_cache = rows.slice(3, 500, 564);
  EXPECT_EQ(
      refusal(ErrorKind::value, [&] { run(kv_rmsnorm_rope_cache, args, context()); }),
      "[kv_rmsnorm_rope_cache] c_kv_cache: expected no byte shared with k_cache, got an overlap");
  EXPECT_TRUE(rows.only_wrote({}));
  write.run(context());
  write_rows(write, rows);
  for (int64_t slot = 0; slot < 64; ++slot)
    EXPECT_TRUE(holds(rows.address(slot * 576), write, slot));
}

// The emulated runs name the instruction set that their CPU should get.
TEST(Dispatch, ChoosesTheBestThatTheCpuHas) {
  const char* expected = std::getenv("LATENTOPS_TEST_EXPECT_ISA");
  if (std::getenv("LATENTOPS_ISA") != nullptr) GTEST_SKIP() << "LATENTOPS_ISA is set";
  const std::string_view best = available_isas().back();
  const bool is_refused_amx = cpu::includes(cpu::cpu_features(), cpu::kAmx) && best != "amx";
  EXPECT_EQ(isa(), expected != nullptr ? expected : is_refused_amx ? "avx512" : best);
}

}  // namespace
}  // namespace latentops::test
