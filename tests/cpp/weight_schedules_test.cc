// That the products' tasks are spread evenly over a large machine, at the sizes of real models.
#include <algorithm>
#include <numeric>
#include <vector>

#include "cpu/shares.h"
#include "ops/linear/schedule.h"
#include "ops/moe/schedule.h"
#include "support.h"

namespace latentops::test {
namespace {

using ops::moe::MoeSchedule;

constexpr double kQ4Bytes = 18.0 / 32;

// The mean of the workers' loads over the largest. Helping each other can only raise it.
double balance_of(const std::vector<int64_t>& loads) {
  return static_cast<double>(std::reduce(loads.begin(), loads.end())) /
         static_cast<double>(std::ranges::max(loads) * std::ssize(loads));
}

TEST(LinearSchedule, KeepsEveryThreadEquallyBusy) {
  for (const int threads : {64, 256}) {
    for (const auto& [rows, columns] : {std::pair{7168, 16384},
                                        {24576, 1536},
                                        {129280, 7168},
                                        {10944, 2048},
                                        {2048, 10944},
                                        {576, 7168}}) {
      for (const int64_t tokens : {1, 16, 100, 512, 2048}) {
        const auto bytes = static_cast<int64_t>(kQ4Bytes * rows * columns);
        const ops::linear::LinearSchedule schedule(1, tokens, rows, bytes, 64, threads);
        std::vector<int64_t> loads(schedule.workers);
        for (int w = 0; w < schedule.workers; ++w) {
          for (int64_t task = schedule.share_start(w); task < schedule.share_start(w + 1); ++task)
            loads[w] +=
                std::min<int64_t>(schedule.tile_tokens,
                                  tokens - task / schedule.strips.count() * schedule.tile_tokens);
        }
        SCOPED_TRACE(testing::Message()
                     << threads << " threads, " << rows << " rows, " << tokens << " tokens");
        EXPECT_EQ(schedule.share_start(schedule.workers), schedule.tasks());
        // A worker needs two panels of its own, and 64 KiB to read.
        EXPECT_GE(schedule.workers, std::min<int64_t>({threads, rows / 32, bytes >> 16}));
        // No share is a whole task over the mean. A small layer has only a task or two for each.
        EXPECT_LE(std::ranges::max(loads),
                  tokens * schedule.strips.count() / schedule.workers + schedule.tile_tokens);
        EXPECT_GE(balance_of(loads), tokens > 16 && rows >= 7168 ? 0.8 : 0.65);
      }
    }
  }
}

TEST(Strips, CoverEachRowOnce) {
  for (int64_t rows = 0; rows < 300; ++rows) {
    for (const int workers : {1, 64}) {
      const weights::Strips strips(rows, 1, workers);
      for (const int runs : {strips.runs(1), strips.runs(64)}) {
        std::vector<int> seen(rows);
        for (int64_t i = 0; i < strips.count() * runs; ++i) {
          const weights::Strips::Run run = strips.run(i / runs, runs, static_cast<int>(i % runs));
          for (int64_t row = 0; row < run.rows; ++row) ++seen.at(run.first_row + row);
        }
        ASSERT_EQ(std::ranges::count(seen, 1), rows);
      }
    }
  }
}

// DeepSeek V3's sizes.
void expect_balanced_experts(int threads, int64_t tokens,
                             const std::function<int64_t(int64_t source)>& expert_of) {
  const ops::moe::MoeSizes sizes{
      tokens, 8, 256, 7168, 2048, static_cast<int64_t>(kQ4Bytes * 3 * 7168 * 2048), 64};
  Arena counting;
  const MoeSchedule sizing(sizes, threads, counting);
  std::vector<std::byte> memory(counting.size());
  Arena arena(memory);
  MoeSchedule schedule(sizes, threads, arena);
  std::vector<int64_t> ids(schedule.pairs());
  for (int64_t source = 0; source < schedule.pairs(); ++source) ids[source] = expert_of(source);
  schedule.group([&](int64_t source) { return ids[source]; });
  ASSERT_EQ(schedule.workers(), threads);
  for (const int64_t strips : {schedule.gate_strips(), schedule.down_strips().count()}) {
    std::vector<int64_t> loads(threads);
    for (int w = 0; w < threads; ++w) {
      for (int64_t task = schedule.share_start(strips, w);
           task < schedule.share_start(strips, w + 1); ++task)
        loads[w] += schedule.tiles()[task / strips].size + MoeSchedule::kTileCost;
    }
    EXPECT_EQ(schedule.share_start(strips, 0), 0);
    EXPECT_GE(balance_of(loads), 0.8) << threads << " threads, " << tokens << " tokens";
  }
}

TEST(MoeSchedule, KeepsEveryThreadEquallyBusy) {
  Random random(0);
  for (const int threads : {64, 256}) {
    expect_balanced_experts(threads, 1, [](int64_t source) { return 31 * source; });
    expect_balanced_experts(threads, 512, [&](int64_t) { return random.between(0, 255); });
    expect_balanced_experts(threads, 512, [](int64_t) { return 7; });
    // Every token takes one expert, and few take any other.
    expect_balanced_experts(threads, 512, [&](int64_t source) {
      return source % 8 == 0 ? 200 : random.one_in(40) ? random.between(0, 255) : -1;
    });
  }
}

TEST(Shares, HandOutEachTaskOnceAndLetWorkersHelpTheirNeighbours) {
  constexpr int kWorkers = 20;
  std::vector<std::byte> memory(4096);
  Arena arena(memory);
  cpu::Shares shares(kWorkers, arena);
  shares.deal(kWorkers, [](int worker) { return int64_t{5} * worker; });
  std::vector<int> done_by(100, -1);
  for (int worker = kWorkers - 1; worker >= 0; --worker) {
    shares.work(worker, [&](int64_t task, bool is_last) {
      EXPECT_EQ(std::exchange(done_by.at(task), worker), -1);
      EXPECT_EQ(is_last, task % 5 == 4);
    });
  }
  EXPECT_EQ(std::ranges::count(done_by, -1), 0);
  EXPECT_EQ(std::ranges::count(done_by, kWorkers - 1), 8 * 5);
}

}  // namespace
}  // namespace latentops::test
