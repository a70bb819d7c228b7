// Many completions at once, which join and leave between steps.
//
// A row's logits do not depend on what runs beside it, nor on when its cache was filled. So no
// choice made here changes a token: not a prefix reused, a prompt cut up, or a job made to wait.
#pragma once

#include <cstdint>
#include <limits>
#include <list>
#include <memory>
#include <vector>

#include "decoder/engine.h"
#include "decoder/job.h"

namespace packmul::detail::lm {

struct Limits {
  /// Jobs past this many wait their turn.
  int64_t running = 64;
  /// How many caches of finished jobs are kept, for their prefixes.
  int64_t kept = 0;
  /// Of all caches. Past it the kept ones go, and then the newest jobs wait and are read again.
  int64_t cache_bytes = std::numeric_limits<int64_t>::max();
  /// The most rows of prompts in a step that other jobs are waiting on for a token. Any other step
  /// has up to three times as many, which is how long a job that arrives may have to wait.
  int64_t prompt_rows = kPassRows;
  /// Checks every guess, whatever it costs. For tests, since otherwise that depends on the clock.
  bool eager = false;
};

/// For one thread at a time.
class Scheduler {
 public:
  /// `draft` may be null.
  Scheduler(const Decoder& model, const Decoder* draft, const Limits& limits);

  /// The most tokens in a job: the model's context, or fewer if the caches can't hold that.
  int64_t context() const { return context_; }
  int64_t jobs() const { return std::ssize(running_) + std::ssize(waiting_); }
  int64_t cache_bytes() const;

  /// Returns the job's number.
  int64_t add(Order order);
  /// Does nothing if the job is over.
  void cancel(int64_t job);

  /// Runs the model once. A job may get no token from it, or several, which are in order.
  /// If it throws, no job has lost or gained a token.
  std::vector<NewToken> step();

 private:
  using Jobs = std::list<Job>;

  std::vector<const Caches*> running_caches() const;
  void catch_up(Job& job) const;
  bool fit_in_memory();
  bool is_being_read(const Job& job) const;
  void admit();
  bool share_prompt_rows(bool others_wait);
  void run(Engine::Workspace& work);
  void choose(const cpu::LayerKernels& kernels, float* logits, Job& job) const;
  std::vector<NewToken> settle();
  Jobs::iterator retire(Jobs::iterator job);

  std::shared_ptr<Engine> model_;
  std::shared_ptr<Engine> draft_;
  Limits limits_;
  int64_t context_;

  Jobs running_;  // the oldest is first in both
  Jobs waiting_;
  Prefixes prefixes_;
  int64_t next_id_ = 0;
  bool is_full_ = false;  // a job did not fit, and none has left since
};

}  // namespace packmul::detail::lm
