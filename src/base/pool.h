#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>

namespace packmul::detail {

/// Our own worker threads, for processes with no OpenMP runtime to share. They watch for more work
/// for a moment after each job, then sleep. A pool is never destroyed: its threads are detached.
class Pool {
 public:
  /// Calls `body(data)` on this thread and on up to `threads - 1` others. A worker that wakes
  /// after this thread has finished is not waited for, so any one call must be able to do all of
  /// the work. While another caller has the pool, this thread does.
  void run(void (*body)(void*), void* data, int threads);

 private:
  [[noreturn]] void work();

  std::mutex caller_;
  int workers_ = 0;

  std::mutex sleep_;
  std::condition_variable wake_;
  std::atomic<uint64_t> job_number_{0};
  std::atomic<int> seats_{0};   // how many more workers may join the job
  std::atomic<int> active_{0};  // workers that hold a seat or are asking for one
  void (*body_)(void*) = nullptr;
  void* data_ = nullptr;
};

}  // namespace packmul::detail
