#include "base/threads.h"

#include <pthread.h>

#include <atomic>
#include <exception>
#include <utility>

#include "base/check.h"
#include "base/cores.h"
#include "base/crew.h"
#include "base/pool.h"

namespace packmul {
namespace detail {
namespace {

constexpr int kMostThreads = 4096;

struct State {
  std::atomic<int> requested{0};
  std::atomic<decltype(OpenMp::parallel)> omp_parallel{nullptr};
  std::atomic<decltype(OpenMp::max_threads)> omp_max_threads{nullptr};
  Pool* pool = new Pool;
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

// As last found. Each thread has an affinity of its own.
int& own_cores() {
  thread_local int cores = usable_cores();
  return cores;
}

thread_local Polling* polling = nullptr;
thread_local bool takes_turns = false;

// Where the loops that this thread starts will run.
enum class Venue : uint8_t { kPool, kOwnCrew, kHere };
thread_local Venue venue = Venue::kPool;
thread_local int crew_size = 1;

Crew& own_crew() {
  thread_local Crew crew;
  return crew;
}

class AtVenue {
 public:
  explicit AtVenue(Venue now) : before_(std::exchange(venue, now)) {}
  AtVenue(const AtVenue&) = delete;
  AtVenue& operator=(const AtVenue&) = delete;
  ~AtVenue() { venue = before_; }

 private:
  Venue before_;
};

// One entry to the pool. Every thread calls `join`.
struct Entry {
  void (*body)(const void*);
  const void* context;
  Crew& crew = own_crew();
  const Venue* leader = &venue;
  std::exception_ptr error = nullptr;

  static void join(void* data) {
    Entry& entry = *static_cast<Entry*>(data);
    if (entry.leader != &venue) {
      const AtVenue at(Venue::kHere);
      entry.crew.serve();
      return;
    }
    try {
      const AtVenue at(Venue::kOwnCrew);
      entry.body(entry.context);
    } catch (...) {
      entry.error = std::current_exception();
    }
    entry.crew.dismiss();
  }
};

}  // namespace

Polling::Polling(void (*poll)()) : poll_(poll), outer_(std::exchange(polling, this)) {}

Polling::~Polling() { polling = outer_; }

void Polling::poll_if_due() {
  constexpr std::chrono::milliseconds kPeriod{100};
  if (polling == nullptr || std::chrono::steady_clock::now() - polling->last_ < kPeriod) return;
  const AtVenue at(Venue::kHere);  // it may run a signal handler that calls us
  polling->poll_();
  polling->last_ = std::chrono::steady_clock::now();
}

TakingTurns::TakingTurns() : before_(std::exchange(takes_turns, true)) {}

TakingTurns::~TakingTurns() { takes_turns = before_; }

void share_threads(OpenMp runtime) {
  state().omp_max_threads = runtime.max_threads;
  if (!state().forked) state().omp_parallel = runtime.parallel;
}

int thread_count() {
  if (venue != Venue::kPool) return venue == Venue::kOwnCrew ? crew_size : 1;
  if (const int requested = state().requested; requested > 0) return requested;
  const auto shared = state().omp_max_threads.load();
  return shared != nullptr ? shared() : own_cores();
}

void run_with_crew(int threads, void (*body)(const void*), const void* context) {
  if (venue != Venue::kPool) {
    body(context);
    return;
  }
  if (threads == 1) {
    const AtVenue at(Venue::kHere);
    body(context);
    return;
  }
  // Always the whole team: GNU's runtime ends the threads that a smaller one leaves out.
  const auto parallel = takes_turns ? nullptr : state().omp_parallel.load();
  crew_size = parallel != nullptr ? thread_count() : threads;
  Entry entry{body, context};
  entry.crew.muster(crew_size);
  if (parallel != nullptr) {
    parallel(&Entry::join, &entry, crew_size, 0);
  } else {
    state().pool->run(&Entry::join, &entry, crew_size, takes_turns);
  }
  if (entry.error) std::rethrow_exception(entry.error);
}

void run_tasks(int64_t count, void (*task)(const void*, int64_t), const void* context) {
  if (count <= 1 || venue == Venue::kHere) {
    for (int64_t i = 0; i < count; ++i) {
      Polling::poll_if_due();
      task(context, i);
    }
  } else if (venue == Venue::kOwnCrew) {
    const AtVenue at(Venue::kHere);
    own_crew().share(count, task, context, &Polling::poll_if_due);
  } else {
    const auto again = [=] { run_tasks(count, task, context); };
    run_with_crew(
        static_cast<int>(std::min<int64_t>(thread_count(), count)),
        [](const void* call) { (*static_cast<decltype(&again)>(call))(); }, &again);
  }
}

}  // namespace detail

void set_num_threads(int count) {
  if (count < 0 || count > detail::kMostThreads) {
    detail::fail("set_num_threads", "the count must be from 1 to ", detail::kMostThreads,
                 ", or 0 for the default, not ", count);
  }
  detail::state().requested = count;
  detail::own_cores() = detail::usable_cores();
}

int get_num_threads() {
  detail::own_cores() = detail::usable_cores();
  return detail::thread_count();
}

}  // namespace packmul
