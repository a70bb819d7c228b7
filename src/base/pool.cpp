#include "base/pool.h"

#include <algorithm>
#include <system_error>
#include <thread>

namespace packmul::detail {

void Pool::run(void (*body)(void*), void* data, int threads, bool waits) {
  const auto caller =
      waits ? std::unique_lock(caller_) : std::unique_lock(caller_, std::try_to_lock);
  if (!caller) {
    body(data);
    return;
  }
  try {
    while (std::ssize(workers_) < threads - 1) {
      std::thread([this, worker = &workers_.emplace_back()] { work(*worker); }).detach();
    }
  } catch (const std::system_error&) {
    workers_.pop_back();  // the system has no more to give
  }
  const auto end = workers_.begin() + std::min<int64_t>(threads - 1, std::ssize(workers_));
  body_ = body;
  data_ = data;
  std::for_each(workers_.begin(), end, [](Worker& worker) {
    worker.state = State::kInvited;
    worker.changed.notify();
  });
  body(data);
  std::for_each(workers_.begin(), end, [](Worker& worker) {
    State invited = State::kInvited;
    if (!worker.state.compare_exchange_strong(invited, State::kIdle)) {
      worker.changed.wait([&] { return worker.state == State::kIdle; });
    }
  });
}

void Pool::work(Worker& worker) {
  for (;;) {
    worker.changed.wait([&] { return worker.state == State::kInvited; });
    State invited = State::kInvited;
    if (!worker.state.compare_exchange_strong(invited, State::kWorking)) continue;
    body_(data_);
    worker.state = State::kIdle;
    worker.changed.notify();
  }
}

}  // namespace packmul::detail
