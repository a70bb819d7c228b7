#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

namespace packmul::detail {

/// Waiting for another thread, which usually takes microseconds but may have lost its core.
/// A waiter spins, then offers its core to others, and then sleeps.
class Signal {
 public:
  /// `ready` reads atomics. Whoever changes them calls `notify` afterwards.
  template <class Condition>
  void wait(const Condition& ready) {
    for (int i = 0; i < kSpins; ++i) {
      if (ready()) return;
      relax();
    }
    const auto deadline = std::chrono::steady_clock::now() + kWatchTime;
    while (std::chrono::steady_clock::now() < deadline) {
      if (ready()) return;
      std::this_thread::yield();
    }
    std::unique_lock lock(mutex_);
    ++sleepers_;
    wake_.wait(lock, ready);
    --sleepers_;
  }

  void notify() {
    if (sleepers_ == 0) return;
    const std::scoped_lock lock(mutex_);
    wake_.notify_all();
  }

 private:
  static constexpr int kSpins = 256;
  // Long enough to bridge the gap between two calls from Python; waking a thread costs as much.
  static constexpr std::chrono::microseconds kWatchTime{100};

  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace packmul::detail
