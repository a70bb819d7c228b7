#include "base/pool.h"

#include <chrono>
#include <system_error>
#include <thread>

namespace packmul::detail {
namespace {

// Long enough to bridge the gap between two calls from Python; waking a thread costs as much.
constexpr std::chrono::microseconds kWatchTime{100};

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

template <class Condition>
bool watch(const Condition& done) {
  const auto deadline = std::chrono::steady_clock::now() + kWatchTime;
  while (!done()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    relax();
  }
  return true;
}

}  // namespace

void Pool::run(void (*body)(void*), void* data, int threads) {
  const std::unique_lock caller(caller_, std::try_to_lock);
  if (!caller) {
    body(data);
    return;
  }
  try {
    for (; workers_ < threads - 1; ++workers_) std::thread([this] { work(); }).detach();
  } catch (const std::system_error&) {
    threads = workers_ + 1;  // the system has no more to give
  }
  body_ = body;
  data_ = data;
  seats_ = threads - 1;
  {
    const std::scoped_lock lock(sleep_);
    ++job_number_;
  }
  wake_.notify_all();
  body(data);
  seats_ = 0;
  while (!watch([this] { return active_ == 0; })) std::this_thread::yield();
}

void Pool::work() {
  for (uint64_t seen = 0;;) {
    const auto has_job = [&] { return job_number_ != seen; };
    if (!watch(has_job)) {
      std::unique_lock lock(sleep_);
      wake_.wait(lock, has_job);
    }
    seen = job_number_;
    ++active_;
    int seats = seats_;
    while (seats > 0 && !seats_.compare_exchange_weak(seats, seats - 1)) relax();
    if (seats > 0) body_(data_);
    --active_;
  }
}

}  // namespace packmul::detail
