#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <mutex>
#include <vector>

#include "base/memory.h"
#include "base/signal.h"

namespace packmul::detail {

/// Threads that stand by while one, the leader, hands out loop after loop.
///
/// There is no barrier. A loop is over when its tasks are, so the leader waits only for threads
/// that hold a task, and never for one that is late, asleep or without a core.
class Crew {
 public:
  using Task = void (*)(const void* context, int64_t index);

  /// Before any thread joins. It allocates only if `threads` is more than ever before.
  void muster(int threads);

  /// For the leader: runs the tasks below `count`, which is less than 2^32, calling `between`
  /// before each of its own. Afterwards it throws what the lowest task threw.
  void share(int64_t count, Task task, const void* context, void (*between)());
  void dismiss();

  /// For the others: takes tasks until the crew is dismissed.
  void serve();

 private:
  /// Consecutive tasks. Its owner takes them from the front and others from the back, so that the
  /// owner's reads stay sequential.
  class alignas(kCacheLine) Run {
   public:
    void assign(uint64_t first, uint64_t end) {
      bounds_.store(first << 32 | end, std::memory_order_release);
    }
    /// Negative if there is none.
    int64_t take(bool from_front);

   private:
    std::atomic<uint64_t> bounds_{0};
  };

  void drain(int own, void (*between)());
  void attempt(int64_t index, void (*between)());

  std::vector<Run> runs_;
  int threads_ = 0;
  std::atomic<int> arrivals_{0};

  // A thread reads the task only after taking an index, which keeps its loop from ending.
  alignas(kCacheLine) std::atomic<int64_t> loop_number_{0};
  Task task_ = nullptr;
  const void* context_ = nullptr;
  std::atomic<int64_t> first_failure_{0};
  Signal started_;

  alignas(kCacheLine) std::atomic<int64_t> unfinished_{0};
  Signal finished_;
  std::mutex failing_;
  std::exception_ptr error_;
};

}  // namespace packmul::detail
