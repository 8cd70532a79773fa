#include <atomic>
#include <cfenv>
#include <thread>

#include "core/pool.h"
#include "latentops/loops.h"
#include "write_case.h"

namespace latentops::test {
namespace {

constexpr WriteShape kLong = {.type = DType::fp32, .length = 400, .pages = 40};

TEST(Pool, RunsEveryItemOnceForManyCallersAtATime) {
  std::array<std::jthread, 3> callers;
  for (int caller = 0; caller < 3; ++caller) {
    callers.at(caller) = std::jthread([caller] {
      for (int round = 0; round < 200; ++round) {
        std::vector<int> runs(round + caller);
        parallel_for({.parallel_for = run_on_own_pool}, 1 + round % 5, std::ssize(runs),
                     [&](int, int64_t begin, int64_t end) {
                       for (int64_t item = begin; item < end; ++item) ++runs[item];
                     });
        ASSERT_EQ(runs, std::vector(runs.size(), 1));
        if (round % 50 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
      }
    });
  }
}

// Neither share can end until the other has begun.
TEST(Pool, WakesASleepingHelper) {
  for (int round = 0; round < 3; ++round) {
    std::atomic<int> begun = 0;
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(60);
    parallel_for({.parallel_for = run_on_own_pool}, 2, 2, [&](int, int64_t, int64_t) {
      ++begun;
      while (begun < 2 && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
      EXPECT_EQ(begun, 2);
    });
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
}

TEST(Pool, GivesEveryShareTheCallersFloatingPointModes) {
  const auto rounding_upward = [](void*, int workers, void (*work)(void*, int), void* job) {
    const std::jthread other([&] {
      std::fesetround(FE_UPWARD);
      while (workers > 0) work(job, --workers);
      EXPECT_EQ(std::fegetround(), FE_UPWARD);
    });
  };
  std::array<int, 2> modes = {-1, -1};
  parallel_for({.parallel_for = rounding_upward}, 2, 2,
               [&](int worker, int64_t, int64_t) { modes.at(worker) = std::fegetround(); });
  EXPECT_EQ(modes, (std::array{FE_TONEAREST, FE_TONEAREST}));
}

TEST(Context, UsesTheCallersPool) {
  Random random(1);
  const WriteCase write(kLong, random);
  int workers_seen = 0;
  const auto backwards = [](void* seen, int workers, void (*work)(void*, int), void* job) {
    *static_cast<int*>(seen) = workers;
    while (workers > 0) work(job, --workers);
  };
  write.run({.threads = 3, .parallel_for = backwards, .pool = &workers_seen});
  EXPECT_EQ(workers_seen, 3);
  write.check();
}

TEST(Context, StaysInsideTheCallersWorkspace) {
  for_each_seed(20, [](Random& random) {
    WriteShape shape = kLong;
    shape.length = random.pick({3, 50, 400});
    shape.latent_type = random.pick({DType::fp32, DType::int8});
    shape.key_with_v = random.pick({-1, 192});
    const WriteCase write(shape, random, true);
    Context context{.threads = static_cast<int>(random.between(1, 3))};
    const size_t size = workspace_size(write.args(), context);
    const Array memory(DType::int8, {static_cast<int64_t>(size) + random.between(0, 1)});
    context.workspace = {memory.address(0), size - 1};
    EXPECT_EQ(refusal(ErrorKind::value, [&] { write.run(context); }),
              "[kv_rmsnorm_rope_cache] workspace: expected at least " + std::to_string(size) +
                  " bytes, got " + std::to_string(size - 1));
    context.workspace = {memory.address(0), size};
    write.run(context);
    write.check();
  });
}

TEST(Context, RefusesAWorkspaceInsideATensor) {
  Random random(1);
  const WriteCase write({}, random);
  EXPECT_EQ(
      refusal(ErrorKind::value,
              [&] { write.run({.workspace = {write.latent.cache.address(0), 65536}}); }),
      "[kv_rmsnorm_rope_cache] workspace: expected no byte shared with c_kv_cache, got an overlap");
  write.expect_untouched();
}

TEST(Workspace, IsAFewWordsATokenWhateverTheCache) {
  const auto size = [](int64_t tokens, int64_t pages) {
    const auto tensor = [](const Dims& shape) { return Tensor(nullptr, DType::bf16, shape); };
    const Tensor strided(nullptr, DType::bf16, {tokens, 1, 1, 576}, {1152, 0, 0, 2});
    return workspace_size(KvRmsNormRopeCacheArgs{.kv = strided,
                                                 .gamma = tensor({512}),
                                                 .cos = tensor({1, 1, 1, 64}),
                                                 .sin = tensor({1, 1, 1, 64}),
                                                 .index = Tensor(nullptr, DType::int32, {tokens}),
                                                 .k_cache = tensor({pages, 128, 1, 64}),
                                                 .c_kv_cache = tensor({pages, 128, 1, 512}),
                                                 .cache_mode = CacheMode::pa},
                          {.threads = 2});
  };
  EXPECT_LT(size(1, 1'000'000'000), 8192U);
  EXPECT_LT(size(1'000'000, 1'000'000'000), 3 * 8 * 1'000'000U + 128 * 1024);
}

TEST(Settings, RefuseBadValues) {
  EXPECT_EQ(refusal(ErrorKind::value, [] { set_num_threads(0); }),
            "[set_num_threads] threads: expected an integer from 1 to 4096, got 0");
  EXPECT_EQ(refusal(ErrorKind::value, [] { set_streaming("a\n"); }),
            "[set_streaming] policy: expected auto, always or never, got \"a\\x0a\"");
}

TEST(TypedApi, RefusesWhatPythonCannotSpell) {
  Random random(1);
  const WriteCase write({}, random);
  const auto refused = [&](ErrorKind kind,
                           const std::function<void(KvRmsNormRopeCacheArgs&)>& spoil) {
    KvRmsNormRopeCacheArgs args = write.args();
    spoil(args);
    const std::string message = refusal(kind, [&] { kv_rmsnorm_rope_cache(args); });
    return message.substr(message.find(' ') + 1);
  };
  EXPECT_EQ(refused(ErrorKind::value, [](auto& a) { a.rope = RopeStyle{7}; }),
            R"(rope: expected "pairs_to_halves", "halves" or "pairs", got 7)");
  EXPECT_EQ(refused(ErrorKind::value, [](auto& a) { a.kv.data = nullptr; }),
            "kv: expected a tensor with data, got a null pointer");
  EXPECT_EQ(refused(ErrorKind::value, [](auto& a) { a.gamma.strides = {}; }),
            "gamma: expected one stride for each axis, got shape [512] with strides []");
  EXPECT_EQ(refused(ErrorKind::value, [](auto& a) { a.is_output_kv = true; }),
            "k_rope: expected a tensor to fill, got none");
  EXPECT_EQ(refused(ErrorKind::type, [](auto& a) { a.sin.device = {DeviceType::cuda, 1}; }),
            "sin: expected device cpu, as kv, got cuda:1");
  EXPECT_EQ(refused(ErrorKind::value,
                    [](auto& a) {
                      a.k_cache = Tensor(static_cast<const void*>(a.k_cache.data), DType::bf16,
                                         a.k_cache.shape);
                    }),
            "k_cache: expected a writable tensor, got a read-only one");
  write.expect_untouched();
}

}  // namespace
}  // namespace latentops::test
