#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <mutex>

#include "base/memory.h"
#include "base/signal.h"

namespace packmul::detail {

/// Our own worker threads, for processes with no OpenMP runtime to share. They watch for more work
/// for a moment after each job, then sleep. A pool is never destroyed: its threads are detached.
class Pool {
 public:
  /// Calls `body(data)` on this thread and on up to `threads - 1` others. A worker that wakes
  /// after this thread has finished is not waited for, so any one call must be able to do all of
  /// the work. While another caller has the pool, this thread does, unless it `waits`.
  void run(void (*body)(void*), void* data, int threads, bool waits);

 private:
  enum class State : uint8_t { kIdle, kInvited, kWorking };

  struct alignas(kCacheLine) Worker {
    std::atomic<State> state{State::kIdle};
    Signal changed;
  };

  [[noreturn]] void work(Worker& worker);

  std::mutex caller_;
  std::deque<Worker> workers_;
  void (*body_)(void*) = nullptr;
  void* data_ = nullptr;
};

}  // namespace packmul::detail
