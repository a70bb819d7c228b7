// Sharing a loop among threads.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>

#include "base/memory.h"
#include "packmul/runtime.h"

namespace packmul::detail {

/// Entry points of an OpenMP runtime that the process has already loaded, such as PyTorch's.
struct OpenMp {
  void (*parallel)(void (*body)(void*), void* data, unsigned threads, unsigned flags) = nullptr;
  int (*max_threads)() = nullptr;
};

/// Runs loops on that runtime's threads from now on, so that two pools never spin against each
/// other. A forked child goes back to our own pool: GNU's runtime hangs there.
void share_threads(OpenMp runtime);

/// While this lives, the loops of the thread that made it call `poll` on that thread, between
/// tasks and about ten times a second. What it throws ends the loop.
class Polling {
 public:
  explicit Polling(void (*poll)());
  Polling(const Polling&) = delete;
  Polling& operator=(const Polling&) = delete;
  ~Polling();

  static void poll_if_due();

 private:
  void (*poll_)();
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
  Polling* outer_;
};

/// A loop that finds our pool in use runs alone on its thread. While this lives, the loops of the
/// thread that made it wait for the pool instead, and don't each start an OpenMP team.
class TakingTurns {
 public:
  TakingTurns();
  TakingTurns(const TakingTurns&) = delete;
  TakingTurns& operator=(const TakingTurns&) = delete;
  ~TakingTurns();

 private:
  bool before_;
};

/// The threads that a loop started here would have. Unlike `get_num_threads`, this does not ask
/// the system again, so it costs nothing.
int thread_count();

void run_with_crew(int threads, void (*body)(const void* context), const void* context);

/// Calls `body()` on this thread, within one entry to the thread pool. Its loops then start in a
/// fraction of a microsecond, and allocate nothing.
template <class Body>
void with_crew(const Body& body) {
  run_with_crew(
      get_num_threads(), [](const void* context) { (*static_cast<const Body*>(context))(); },
      &body);
}

void run_tasks(int64_t count, void (*task)(const void* context, int64_t index),
               const void* context);

/// Calls `task(i)` for each i below `count`. Each thread starts on a run of consecutive tasks,
/// which keeps its reads sequential, and then helps the others. If tasks throw, the exception of
/// the lowest one is rethrown, whatever the thread count. A loop within a task stays on its thread.
template <class Task>
void parallel_for(int64_t count, const Task& task) {
  run_tasks(
      count, [](const void* context, int64_t i) { (*static_cast<const Task*>(context))(i); },
      &task);
}

/// Calls `body(begin, end)` over `count` items of `cost` elements each, in pieces worth a thread.
template <class Body>
void parallel_ranges(int64_t count, int64_t cost, const Body& body) {
  constexpr int64_t kElementsPerTask = 1 << 15;
  const int64_t step = ceil_div(kElementsPerTask, std::max<int64_t>(cost, 1));
  parallel_for(ceil_div(count, step),
               [&](int64_t i) { body(i * step, std::min(count, (i + 1) * step)); });
}

}  // namespace packmul::detail
