#include "base/threads.h"

#include <atomic>
#include <fstream>
#include <thread>

#include "base/cores.h"
#include "base/crew.h"
#include "support.h"

namespace packmul::test {
namespace {

class Threads : public testing::Test {
 protected:
  void SetUp() override { set_num_threads(4); }
  void TearDown() override { set_num_threads(0); }
};

TEST_F(Threads, EveryTaskRunsOnceWhileSeveralThreadsCall) {
  std::vector<std::thread> callers;
  callers.reserve(3);
  for (int caller = 0; caller < 3; ++caller) {
    callers.emplace_back([] {
      for (int64_t count = 0; count < 300; ++count) {
        std::vector<int> runs(count);
        detail::parallel_for(count, [&](int64_t i) { ++runs[i]; });
        ASSERT_EQ(runs, std::vector<int>(count, 1));
      }
    });
  }
  for (std::thread& caller : callers) caller.join();
}

TEST_F(Threads, WorkersReallyJoin) {
  std::atomic<int> waiting{0};
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(30);
  detail::parallel_for(4, [&](int64_t) {
    ++waiting;
    while (waiting < 4 && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
    EXPECT_EQ(waiting, 4);
  });
}

TEST_F(Threads, TheFirstFailureIsTheOneReported) {
  const auto fail_from_37 = [](int64_t i) {
    if (i >= 37) throw Error(std::to_string(i));
  };
  for (int trial = 0; trial < 50; ++trial) {
    EXPECT_EQ(error_of([&] { detail::parallel_for(1000, fail_from_37); }), "37");
  }
}

TEST_F(Threads, LoopsOfACrewSeeEachOtherAndMayNest) {
  std::vector<int> sums(50);
  detail::with_crew([&] {
    for (int loop = 0; loop < 500; ++loop) {
      detail::parallel_for(50, [&](int64_t i) {
        detail::parallel_for(2, [&](int64_t) { ++sums[(i + loop) % 50]; });
      });
    }
    EXPECT_EQ(error_of([] { detail::parallel_for(9, [](int64_t) { throw Error("x"); }); }), "x");
    detail::parallel_for(50, [&](int64_t i) { ++sums[i]; });
  });
  EXPECT_EQ(sums, std::vector<int>(50, 1001));
}

// A counting barrier would wait for ever.
TEST_F(Threads, ACrewDoesNotWaitForThoseWhoNeverCome) {
  detail::Crew crew;
  crew.muster(4);
  std::vector<int> runs(10);
  const auto count = [](const void* all, int64_t i) { ++(*static_cast<int* const*>(all))[i]; };
  int* const all = runs.data();
  for (int loop = 0; loop < 3; ++loop)
    crew.share(10, count, static_cast<const void*>(&all), nullptr);
  crew.dismiss();
  crew.serve();
  EXPECT_EQ(runs, std::vector<int>(10, 3));
}

TEST_F(Threads, TheQuotaIsTheTightestOfAnyGroupAbove) {
  const std::filesystem::path root = testing::TempDir() + "packmul-" + std::to_string(getpid());
  const auto write = [&](const std::string& name, const std::string& text) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text;
    return detail::cgroup_quota(root);
  };
  EXPECT_EQ(write("proc/self/cgroup", "0::/a/b\n"), 0);
  EXPECT_EQ(write("sys/fs/cgroup/a/b/cpu.max", "max 100000\n"), 0);
  EXPECT_EQ(write("sys/fs/cgroup/a/b/cpu.max", "750000 100000\n"), 8);
  EXPECT_EQ(write("sys/fs/cgroup/a/cpu.max", "150000 50000\n"), 3);
  EXPECT_EQ(write("proc/self/cgroup", "4:cpuset:/\n3:cpu,cpuacct:/docker/x\n"), 0);
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n"), 0);
  EXPECT_EQ(write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n"), 1);
  std::filesystem::remove_all(root);
}

#ifdef __linux__
TEST_F(Threads, TheDefaultFollowsTheAffinity) {
  set_num_threads(0);
  std::thread([] {
    cpu_set_t one{};
    CPU_SET(sched_getcpu(), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
    EXPECT_EQ(get_num_threads(), 1);
  }).join();
  EXPECT_EQ(detail::thread_count(), detail::usable_cores());
}
#endif

}  // namespace
}  // namespace packmul::test
