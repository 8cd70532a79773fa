#include "latentops/profile.h"

#include <thread>

#include "core/tuning_file.h"
#include "cpu/counters.h"
#include "profile/report.h"
#include "support.h"

namespace latentops::test {
namespace {

void norm_rows(int64_t rows, int threads = 1) {
  const Array x(DType::fp32, {rows, 512});
  rms_norm({x, Array(DType::fp32, {512}), 1e-5, Array(DType::fp32, x.shape)}, {.threads = threads});
}

TEST(Profile, KeepsItsFirstCallsFromEveryThreadAndCountsTheRest) {
  Profile outer;
  Profile inner(5);
  {
    std::array<std::jthread, 3> callers;
    for (auto& caller : callers)
      caller = std::jthread([] { norm_rows(1), norm_rows(1), norm_rows(1); });
  }
  inner.stop();
  norm_rows(1);
  EXPECT_EQ(inner.calls().size(), 5);
  EXPECT_EQ(inner.dropped(), 4);
  EXPECT_EQ(outer.calls().size(), 10);
  EXPECT_TRUE(inner.table().ends_with("not kept: 4.\n"));
}

TEST(Profile, CountsBytesOperationsThreadsAndGaps) {
  const Profile profile;
  norm_rows(1, 2);
  std::this_thread::sleep_for(std::chrono::milliseconds(2));
  norm_rows(200, 2);
  const std::vector<ProfiledCall> calls = profile.calls();
  EXPECT_EQ(calls[0].threads, 1);
  EXPECT_EQ(calls[1].threads, 2);
  EXPECT_EQ(calls[1].kernel, isa());
  EXPECT_EQ(calls[1].bytes, 401 * 512 * 4);
  EXPECT_EQ(calls[1].operations, 200 * 512 * 4);
  EXPECT_GE(calls[1].idle_before, 2e-3);
  EXPECT_GT(calls[1].bandwidth, 0);
  EXPECT_GT(calls[1].peak, 0);
}

TEST(Profile, ReportsTheCeilingThatBindsAndEscapesNames) {
  const ProfiledCall call{.op = "a\"b\\\n\xff\xc3\xa9",
                          .kernel = "k",
                          .tensors = {},
                          .device = {},
                          .seconds = 4,
                          .bytes = 10,
                          .operations = 30,
                          .instructions_per_cycle = 2.5,
                          .bandwidth = 10,
                          .peak = 10};
  const std::string trace = trace_of({call}, 0);
  EXPECT_NE(trace.find(R"("name":"a\u0022b\u005c\u000a\u00ff)"
                       "\xc3\xa9\""),
            std::string::npos);
  EXPECT_NE(trace.find(R"("share":0.7500,"share_of":"peak")"), std::string::npos);
  EXPECT_NE(table_of({call, call}, 0, false).find("75% of peak        1  2.50"), std::string::npos);
}

// Virtual machines seldom have the CPU's own counters, so Linux's stand in.
TEST(Counters, ReadsTwoEventsTogether) {
  const cpu::Counters counters(PERF_TYPE_SOFTWARE, PERF_COUNT_SW_PAGE_FAULTS,
                               PERF_COUNT_SW_TASK_CLOCK);
  const cpu::Counts before = counters.read();
  if (before.cycles == 0) GTEST_SKIP() << "this machine or build lacks perf events";
  const Array fresh(DType::uint8, {1 << 20});
  const cpu::Counts after = counters.read();
  EXPECT_GT(after.instructions, before.instructions);
  EXPECT_GT(after.cycles - before.cycles, after.instructions - before.instructions);
}

TEST(TuningFile, IsReadBackAsWrittenAndRefusedWhenCutShort) {
  const TileSizes sizes = {{"a.b", 48}, {"c.d", 1 << 20}};
  const std::string contents = format_tuning(sizes);
  EXPECT_EQ(parse_tuning(contents), sizes);
  for (size_t length = 0; length < contents.find("\na.b"); ++length)
    refusal(ErrorKind::value, [&] { parse_tuning(contents.substr(0, length)); });
}

}  // namespace
}  // namespace latentops::test
