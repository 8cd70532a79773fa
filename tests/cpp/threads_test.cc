// Waiting for other threads, and counting the CPUs.
#include <gtest/gtest.h>

#include <algorithm>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <latch>
#include <map>
#include <thread>
#include <vector>

#include "core/cpus.h"
#include "core/pool.h"
#include "core/progress.h"

namespace latentops::test {
namespace {

// Each worker waits for all the others, so the caller cannot do their shares.
TEST(Pool, GivesEachWorkerTheSameThreadInEveryJob) {
  struct Job {
    std::latch all_started;
    std::map<int, std::thread::id> threads{};
  };
  const auto threads_of = [](int workers) {
    Job job{std::latch(workers)};
    for (int worker = 0; worker < workers; ++worker) job.threads[worker] = {};
    run_on_own_pool(
        nullptr, workers,
        [](void* erased, int worker) {
          static_cast<Job*>(erased)->threads.at(worker) = std::this_thread::get_id();
          static_cast<Job*>(erased)->all_started.arrive_and_wait();
        },
        &job);
    return job.threads;
  };
  const auto first = threads_of(8);
  EXPECT_EQ(first.at(0), std::this_thread::get_id());
  for (const int workers : {3, 8, 2, 5})
    EXPECT_TRUE(std::ranges::includes(first, threads_of(workers)));
}

// More threads than a futex has bits, each of which sleeps at once.
TEST(Progress, GivesSleepingThreadsTheirTurnsInOrder) {
  constexpr int kThreads = 40;
  Progress progress;
  std::vector<int> order;
  {
    std::vector<std::jthread> threads;
    for (int first = kThreads - 1; first >= 0; --first) {
      threads.emplace_back([&, first] {
        for (int turn = first; turn < 5 * kThreads; turn += kThreads) {
          ASSERT_TRUE(progress.wait_for(turn, {}));
          order.push_back(turn);
          progress.advance();
        }
      });
    }
  }
  EXPECT_EQ(order.size(), 5U * kThreads);
  EXPECT_TRUE(std::ranges::is_sorted(order));
}

// A waiter that spun would take the core from the thread that it waits for.
TEST(Progress, SleepsWhileTheCountStandsStill) {
  Progress progress;
  const std::jthread waiter([&] {
    const auto cpu_seconds = [] {
      timespec now{};
      clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
      return static_cast<double>(now.tv_sec) + static_cast<double>(now.tv_nsec) / 1e9;
    };
    const double before = cpu_seconds();
    EXPECT_TRUE(progress.wait_for(1, std::chrono::microseconds(100)));
    EXPECT_LT(cpu_seconds() - before, 0.05);
  });
  std::this_thread::sleep_for(std::chrono::milliseconds(300));
  progress.advance();
}

TEST(Progress, EndsEveryWaitOnceAbandoned) {
  Progress progress;
  const std::jthread waiter([&] { EXPECT_FALSE(progress.wait_for(7, {})); });
  std::this_thread::sleep_for(std::chrono::milliseconds(5));
  progress.abandon();
  EXPECT_FALSE(progress.wait_for(9, {}));
}

int64_t quota_among(const std::map<std::string, std::string>& files) {
  std::string root = testing::TempDir() + "cgroups-XXXXXX";
  EXPECT_NE(mkdtemp(root.data()), nullptr);
  for (const auto& [name, contents] : files) {
    const std::filesystem::path path = root + name;
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << contents;
  }
  const int64_t quota = cgroup_quota(root);
  std::filesystem::remove_all(root);
  return quota;
}

TEST(CgroupQuota, IsTheLeastOnTheWayToTheRootInVersion2) {
  std::map<std::string, std::string> files = {
      {"/proc/self/mountinfo",
       "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
       "30 22 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"},
      {"/proc/self/cgroup", "0::/work.slice/job:7.scope\n"},
      {"/sys/fs/cgroup/work.slice/job:7.scope/cpu.max", "max 100000\n"},
      {"/sys/fs/cgroup/other.slice/cpu.max", "100000 100000\n"}};
  EXPECT_EQ(quota_among(files), kMaxThreads);
  files["/sys/fs/cgroup/cpu.max"] = "800000 100000\n";
  EXPECT_EQ(quota_among(files), 8);
  files["/sys/fs/cgroup/work.slice/cpu.max"] = "250000 100000\n";
  EXPECT_EQ(quota_among(files), 3);
  files["/sys/fs/cgroup/work.slice/job:7.scope/cpu.max"] = "10000 100000\n";
  EXPECT_EQ(quota_among(files), 1);
}

// The container's own cgroup is mounted, while /proc names it from the host's root.
TEST(CgroupQuota, IsFoundInAVersion1Container) {
  std::map<std::string, std::string> files = {
      {"/proc/self/mountinfo",
       "40 30 0:30 /docker/abc /sys/fs/cgroup/cpuset ro - cgroup cgroup rw,cpuset\n"
       "41 30 0:31 /docker/abc /sys/fs/cgroup/cpu,cpuacct ro master:9 - cgroup cgroup "
       "rw,cpu,cpuacct\n"},
      {"/proc/self/cgroup", "5:cpuset:/\n4:cpu,cpuacct:/docker/abc/inner\n0::/\n"},
      {"/sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n"},
      {"/sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1\n"}};
  EXPECT_EQ(quota_among(files), kMaxThreads);
  files["/sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us"] = "400000\n";
  EXPECT_EQ(quota_among(files), 4);
  files["/sys/fs/cgroup/cpu,cpuacct/inner/cpu.cfs_period_us"] = "50000\n";
  files["/sys/fs/cgroup/cpu,cpuacct/inner/cpu.cfs_quota_us"] = "100000\n";
  EXPECT_EQ(quota_among(files), 2);
}

TEST(CgroupQuota, IsNoneWithoutCgroups) { EXPECT_EQ(quota_among({}), kMaxThreads); }

}  // namespace
}  // namespace latentops::test
