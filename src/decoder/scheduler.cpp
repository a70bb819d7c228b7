#include "decoder/scheduler.h"

#include <algorithm>
#include <chrono>
#include <iterator>
#include <utility>

#include "base/check.h"
#include "decoder/checks.h"
#include "decoder/speculation.h"

namespace packmul::detail::lm {
namespace {

constexpr std::string_view kOp = "scheduler";

int64_t unread(const Job& job) { return job.length() - job.caches.main.cached(); }

}  // namespace

Scheduler::Scheduler(const Decoder& model, const Decoder* draft, const Limits& limits)
    : model_(model.engine_),
      draft_(draft != nullptr ? draft->engine_ : nullptr),
      limits_(limits),
      context_(model.context()),
      prefixes_(limits.kept) {
  if (limits.running < 1 || limits.prompt_rows < 1) {
    fail(kOp, "there must be room for a job and a row, not ", limits.running, " and ",
         limits.prompt_rows);
  }
  const int64_t page = model_->shape->page_bytes() + (draft_ ? draft_->shape->page_bytes() : 0);
  if (limits.cache_bytes < page) {
    fail(kOp, "the cache needs ", page, " bytes for each ", cpu::kPagePositions,
         " tokens, which is more than its limit of ", limits.cache_bytes);
  }
  const int64_t pages = std::min(limits.cache_bytes / page, context_);
  context_ = std::min(context_, pages * cpu::kPagePositions);
}

int64_t Scheduler::add(Order order) {
  const int64_t length = std::ssize(order.prompt);
  if (length < 1 || order.most_new_tokens < 1 || order.most_new_tokens > context_ - length) {
    fail(kOp, "a prompt and its new tokens must each be at least 1, and together at most ",
         context_, ", not ", length, " and ", order.most_new_tokens);
  }
  if (order.alternatives.value_or(0) < 0) fail(kOp, "there can't be under 0 alternatives");
  check_tokens(order.prompt, model_->vocabulary());
  check_sampling(order.sampling);
  std::vector<int32_t> tokens = std::exchange(order.prompt, {});
  waiting_.push_back(
      {next_id_, std::move(order), std::move(tokens), length, {Sequence(model_->shape)}});
  return next_id_++;
}

void Scheduler::cancel(int64_t job) {
  const auto is_it = [&](const Job& each) { return each.id == job; };
  if (const auto at = std::find_if(running_.begin(), running_.end(), is_it); at != running_.end()) {
    retire(at);
  } else if (const auto in_line = std::find_if(waiting_.begin(), waiting_.end(), is_it);
             in_line != waiting_.end()) {
    waiting_.erase(in_line);
    is_full_ = false;
  }
}

Scheduler::Jobs::iterator Scheduler::retire(Jobs::iterator job) {
  Caches caches = std::move(job->caches);
  const auto next = running_.erase(job);
  is_full_ = false;
  prefixes_.keep(std::move(caches));
  return next;
}

std::vector<const Caches*> Scheduler::running_caches() const {
  std::vector<const Caches*> all;
  for (const Job& job : running_) all.push_back(&job.caches);
  return all;
}

int64_t Scheduler::cache_bytes() const {
  std::vector<const Caches*> all = running_caches();
  prefixes_.list(all);
  return bytes_of(all);
}

// Gives the caches all of the job's tokens, and so the pages for them.
void Scheduler::catch_up(Job& job) const {
  Caches& caches = job.caches;
  const std::span<const int32_t> tokens = job.tokens;
  caches.main.extend(tokens.subspan(caches.main.length()));
  if (!draft_ || !job.order.speculate || job.length() + kMostGuesses > draft_->model.context) {
    caches.draft.reset();
    return;
  }
  Sequence& draft = caches.draft ? *caches.draft : caches.draft.emplace(draft_->shape);
  // Ids that only one of the models has are padding, and any token will do for a guess.
  const int64_t shared = std::min(draft_->vocabulary(), model_->vocabulary());
  std::vector<int32_t> rest(tokens.begin() + draft.length(), tokens.end());
  std::replace_if(rest.begin(), rest.end(), [&](int32_t id) { return id >= shared; }, 0);
  draft.extend(rest);
}

// New pages are not touched until a step writes them, so it is safe to count them afterwards.
// Returns whether every job still runs.
bool Scheduler::fit_in_memory() {
  if (limits_.cache_bytes == Limits{}.cache_bytes) return true;
  const size_t before = running_.size();
  while (bytes_of(running_caches()) > limits_.cache_bytes) {
    waiting_.splice(waiting_.begin(), running_, std::prev(running_.end()));
    is_full_ = true;
    prefixes_.keep(std::exchange(waiting_.front().caches, Caches{Sequence(model_->shape)}));
  }
  while (cache_bytes() > limits_.cache_bytes) prefixes_.drop_a_page();
  return running_.size() == before;
}

// Whether a running job is about to read much of the same prompt, which is worth waiting for. If it
// has much else to read, it may be given no rows for a long time.
bool Scheduler::is_being_read(const Job& job) const {
  constexpr int64_t kWorthWaiting = 32;
  return std::any_of(running_.begin(), running_.end(), [&](const Job& other) {
    if (unread(other) < kWorthWaiting) return false;
    const Sequence& sequence = other.caches.main;
    const int64_t shared = sequence.of_use_to(job.tokens) - sequence.cached();
    return shared >= kWorthWaiting && 2 * shared >= unread(other);
  });
}

void Scheduler::admit() {
  auto next = waiting_.begin();
  while (next != waiting_.end() && !is_full_ && std::ssize(running_) < limits_.running) {
    const auto job = next++;
    if (is_being_read(*job)) continue;
    if (auto start = prefixes_.start_for(job->tokens, running_caches())) {
      job->caches = std::move(*start);
    }
    if (job->length() == job->prompt_length) job->reused = job->caches.main.length();
    running_.splice(running_.end(), waiting_, job);
    catch_up(*job);
    if (!fit_in_memory()) return;
  }
}

// The shortest go first, so that a long prompt holds up no other. The oldest always has a share,
// so that it gets its turn. Returns whether there were any.
bool Scheduler::share_prompt_rows(bool others_wait) {
  std::vector<Job*> reading;
  int64_t total = 0;
  for (Job& job : running_) {
    if (job.is_decoding()) continue;
    reading.push_back(&job);
    total += unread(job);
  }
  if (reading.empty()) return false;
  // Even steps, since a short last one would read all the weights for a few rows.
  const int64_t most = std::min(limits_.prompt_rows, kPassRows) * (others_wait ? 1 : 3);
  int64_t left = ceil_div(total, ceil_div(total, std::min(most, kPassRows)));
  const auto give = [&](Job* job, int64_t share) {
    const int64_t rows = std::min(unread(*job) - job->rows, share);
    job->rows += rows;
    left -= rows;
  };
  give(reading.front(), ceil_div(left, 4));
  std::stable_sort(reading.begin(), reading.end(),
                   [](const Job* a, const Job* b) { return unread(*a) < unread(*b); });
  for (Job* job : reading) give(job, left);
  return true;
}

std::vector<NewToken> Scheduler::step() {
  try {
    for (Job& job : running_) catch_up(job);
    fit_in_memory();
    admit();
    if (running_.empty()) return {};
    const Engine::Loan work = model_->borrow();
    with_crew([&] { run(*work); });
  } catch (...) {
    // The last token is read again, since its logits are lost.
    for (Job& job : running_) job.caches.truncate(job.length() - 1);
    throw;
  }
  return settle();
}

void Scheduler::run(Engine::Workspace& work) {
  std::vector<Job*> decoding;
  for (Job& job : running_) {
    job.made.clear();
    job.guesses.clear();
    job.rows = job.is_decoding() ? 1 : 0;
    if (job.is_decoding()) decoding.push_back(&job);
  }
  const bool has_prompts = share_prompt_rows(!decoding.empty());
  speculate({*model_, work.pace, draft_.get(), limits_.prompt_rows, limits_.eager}, decoding);

  const auto start = std::chrono::steady_clock::now();
  std::vector<Job*> choosing;
  int64_t outputs = 0;
  for (Job& job : running_) {
    if (job.rows == 0) continue;
    Sequence& sequence = job.caches.main;
    const int64_t end = sequence.cached() + job.rows;
    const int64_t wanted = std::max<int64_t>(end + 1 - job.length(), 0);
    if (wanted > 1) sequence.extend(job.guesses.tokens().first(wanted - 1));
    work.requests.push_back({&sequence, end, wanted});
    if (wanted > 0) choosing.push_back(&job);
    job.first_output = std::exchange(outputs, outputs + wanted);
  }
  float* logits = work.logits.reserve(outputs * model_->vocabulary());
  work.step.run(work.requests, logits);
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  if (!has_prompts) work.pace.note(outputs, taken.count());

  parallel_for(std::ssize(choosing),
               [&](int64_t i) { choose(work.step.kernels().layers, logits, *choosing[i]); });
}

// Takes the job's rows of logits in turn, for as long as each followed the true tokens.
void Scheduler::choose(const cpu::LayerKernels& kernels, float* logits, Job& job) const {
  const Order& order = job.order;
  const std::span<const int32_t> read = job.caches.main.tokens();
  const int64_t width = model_->vocabulary();
  logits += job.first_output * width;
  for (int64_t length = job.length();; ++length, logits += width) {
    const std::span<float> row(logits, width);
    NewToken& made = job.made.emplace_back(NewToken{job.id, 0, Finish::kNotYet, job.reused, {}});
    made.token = order.alternatives
                     ? choose_and_score(kernels, row, read.first(length), order.sampling,
                                        *order.alternatives, made.scores)
                     : choose_token(kernels, row, read.first(length), order.sampling);
    if (made.token == kNoToken) {
      made.finish = Finish::kFailed;
    } else if (std::count(order.end_tokens.begin(), order.end_tokens.end(), made.token) > 0) {
      made.finish = Finish::kEndToken;
    } else if (length + 1 == job.prompt_length + order.most_new_tokens) {
      made.finish = Finish::kLength;
    }
    if (made.finish != Finish::kNotYet || length == std::ssize(read) ||
        read[length] != made.token) {
      return;
    }
  }
}

std::vector<NewToken> Scheduler::settle() {
  std::vector<NewToken> all;
  for (auto job = running_.begin(); job != running_.end();) {
    const int64_t before = job->length();
    for (NewToken& made : job->made) {
      job->tokens.push_back(made.token);
      all.push_back(std::move(made));
    }
    if (job->made.empty()) {
      ++job;
      continue;
    }
    job->guesses.learn(std::span(job->tokens).subspan(before));
    job->caches.truncate(job->length() - 1);
    job = all.back().finish == Finish::kNotYet ? std::next(job) : retire(job);
  }
  return all;
}

}  // namespace packmul::detail::lm
