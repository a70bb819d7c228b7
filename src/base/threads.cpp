#include "base/threads.h"

#include <pthread.h>
#include <sched.h>

#include <atomic>
#include <exception>
#include <limits>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "base/check.h"
#include "base/pool.h"
#include "packmul/runtime.h"

namespace packmul {
namespace detail {
namespace {

constexpr int kMostThreads = 4096;

int usable_cores() {
#ifdef __linux__
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
#endif
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

struct State {
  std::atomic<int> requested{0};
  std::atomic<decltype(OpenMp::parallel)> omp_parallel{nullptr};
  std::atomic<decltype(OpenMp::max_threads)> omp_max_threads{nullptr};
  Pool* pool = new Pool;
  int cores = usable_cores();
  bool forked = false;
};

State& state() {
  static State instance;
  return instance;
}

// Threads don't survive a fork, and their locks may be held, so the child abandons the old pool.
// This is registered on loading because the parent may use OpenMP without ever calling us.
// NOLINTNEXTLINE(bugprone-throwing-static-initialization): the handlers only run later.
[[maybe_unused]] const int kForkHandler = pthread_atfork([] { state(); }, nullptr,
                                                         [] {
                                                           state().forked = true;
                                                           state().omp_parallel = nullptr;
                                                           state().pool = new Pool;
                                                         });

thread_local Polling* polling = nullptr;

class Loop {
 public:
  Loop(int64_t count, int threads, void (*task)(const void*, int64_t), const void* context)
      : runs_(std::min<int64_t>(threads, count)), task_(task), context_(context) {
    const auto runs = static_cast<int64_t>(runs_.size());
    for (int64_t i = 0; i < runs; ++i) {
      runs_[i].next = count * i / runs;
      runs_[i].end = count * (i + 1) / runs;
    }
  }

  static void join(void* loop) { static_cast<Loop*>(loop)->drain(); }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  struct alignas(kCacheLine) Run {
    std::atomic<int64_t> next;
    int64_t end = 0;
  };

  void drain() {
    const size_t own = arrivals_++;
    for (size_t step = 0; step < runs_.size(); ++step) {
      Run& run = runs_[(own + step) % runs_.size()];
      while (run.next.load(std::memory_order_relaxed) < run.end) {
        const int64_t i = run.next.fetch_add(1, std::memory_order_relaxed);
        if (i < run.end && i < first_failure_) attempt(i);
      }
    }
  }

  void attempt(int64_t i) {
    int64_t failed = -1;  // an interruption comes before every task
    try {
      Polling::poll_if_due();
      failed = i;
      task_(context_, i);
    } catch (...) {
      const std::scoped_lock lock(failing_);
      if (failed < first_failure_) {
        first_failure_ = failed;
        error_ = std::current_exception();
      }
    }
  }

  std::vector<Run> runs_;
  void (*task_)(const void*, int64_t);
  const void* context_;
  std::atomic<size_t> arrivals_{0};
  std::atomic<int64_t> first_failure_{std::numeric_limits<int64_t>::max()};
  std::mutex failing_;
  std::exception_ptr error_;
};

}  // namespace

Polling::Polling(void (*poll)()) : poll_(poll), outer_(std::exchange(polling, this)) {}

Polling::~Polling() { polling = outer_; }

void Polling::poll_if_due() {
  constexpr std::chrono::milliseconds kPeriod{100};
  if (polling == nullptr || std::chrono::steady_clock::now() - polling->last_ < kPeriod) return;
  polling->poll_();
  polling->last_ = std::chrono::steady_clock::now();
}

void share_threads(OpenMp runtime) {
  state().omp_max_threads = runtime.max_threads;
  if (!state().forked) state().omp_parallel = runtime.parallel;
}

void run_tasks(int64_t count, void (*task)(const void*, int64_t), const void* context) {
  const int threads = count > 1 ? get_num_threads() : 1;
  if (threads == 1) {
    for (int64_t i = 0; i < count; ++i) {
      Polling::poll_if_due();
      task(context, i);
    }
    return;
  }
  Loop loop(count, threads, task, context);
  if (const auto parallel = state().omp_parallel.load()) {
    // Always the whole team: GNU's runtime ends the threads that a smaller one leaves out.
    parallel(&Loop::join, &loop, threads, 0);
  } else {
    state().pool->run(&Loop::join, &loop, static_cast<int>(std::min<int64_t>(threads, count)));
  }
  loop.rethrow();
}

}  // namespace detail

void set_num_threads(int count) {
  if (count < 0 || count > detail::kMostThreads) {
    detail::fail("set_num_threads", "the count must be from 1 to ", detail::kMostThreads,
                 ", or 0 for the default, not ", count);
  }
  detail::state().requested = count;
}

int get_num_threads() {
  const detail::State& state = detail::state();
  if (const int requested = state.requested; requested > 0) return requested;
  const auto shared = state.omp_max_threads.load();
  return shared != nullptr ? shared() : state.cores;
}

}  // namespace packmul
