#include "base/threads.h"

#include <atomic>
#include <thread>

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

}  // namespace
}  // namespace packmul::test
