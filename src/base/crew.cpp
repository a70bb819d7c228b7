#include "base/crew.h"

#include <algorithm>
#include <utility>

namespace packmul::detail {
namespace {

constexpr int64_t kDismissed = -1;

}  // namespace

int64_t Crew::Run::take(bool from_front) {
  uint64_t bounds = bounds_.load(std::memory_order_relaxed);
  for (;;) {
    const auto first = static_cast<int64_t>(bounds >> 32);
    const auto end = static_cast<int64_t>(bounds & 0xFFFFFFFF);
    if (first == end) return -1;
    const uint64_t rest = from_front ? bounds + (uint64_t{1} << 32) : bounds - 1;
    if (bounds_.compare_exchange_weak(bounds, rest, std::memory_order_acquire)) {
      return from_front ? first : end - 1;
    }
  }
}

void Crew::muster(int threads) {
  if (threads > std::ssize(runs_)) runs_ = std::vector<Run>(threads);
  threads_ = threads;
  arrivals_ = 0;
  loop_number_ = 0;
}

void Crew::share(int64_t count, Task task, const void* context, void (*between)()) {
  task_ = task;
  context_ = context;
  first_failure_.store(count, std::memory_order_relaxed);
  unfinished_.store(count, std::memory_order_relaxed);
  for (int i = 0; i < threads_; ++i) {
    runs_[i].assign(ceil_div(count * i, threads_), ceil_div(count * (i + 1), threads_));
  }
  ++loop_number_;
  started_.notify();
  drain(0, between);
  finished_.wait([this] { return unfinished_ == 0; });
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

void Crew::dismiss() {
  loop_number_ = kDismissed;
  started_.notify();
}

void Crew::serve() {
  const int own = ++arrivals_;
  for (int64_t seen = 0;;) {
    started_.wait([&] { return loop_number_ != seen; });
    seen = loop_number_;
    if (seen == kDismissed) return;
    drain(own, nullptr);
  }
}

void Crew::drain(int own, void (*between)()) {
  int64_t done = 0;
  for (int step = 0; step < threads_; ++step) {
    Run& run = runs_[(own + step) % threads_];
    for (int64_t index = 0; (index = run.take(step == 0)) >= 0; ++done) {
      if (index < first_failure_) attempt(index, between);
    }
  }
  if (done > 0 && unfinished_.fetch_sub(done) == done) finished_.notify();
}

void Crew::attempt(int64_t index, void (*between)()) {
  int64_t failed = -1;  // an interruption comes before every task
  try {
    if (between != nullptr) between();
    failed = index;
    task_(context_, index);
  } catch (...) {
    const std::scoped_lock lock(failing_);
    if (failed < first_failure_) {
      first_failure_ = failed;
      error_ = std::current_exception();
    }
  }
}

}  // namespace packmul::detail
