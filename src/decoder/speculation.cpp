#include "decoder/speculation.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <vector>

namespace packmul::detail::lm {
namespace {

// The tokens that a step is expected to make, and the seconds that it is expected to take.
struct Forecast {
  bool gains_by(double more_tokens, double more_seconds) const {
    return eager || more_tokens * seconds > more_seconds * tokens;
  }
  void add(double more_tokens, double more_seconds) {
    tokens += more_tokens;
    seconds += more_seconds;
  }

  double tokens;
  double seconds;
  bool eager;
};

// Guesses stay in the page that the job holds, so that they need no memory, and on its side of
// LongRoPE's boundary, past which every row would change.
int64_t room_for_guesses(const Job& job, const Model& model) {
  if (!job.order.speculate) return 0;
  const int64_t length = job.length();
  int64_t end = std::min({job.prompt_length + job.order.most_new_tokens - 1, model.context,
                          round_up(length, cpu::kPagePositions), length + kMostGuesses});
  if (const Sequence& main = job.caches.main; !main.is_long()) {
    end = std::min(end, main.shape().longest_short);
  }
  return end - length;
}

struct Drafting {
  Job* job;
  Sequence* draft;
};

// One step of the draft model. Each job that it has caught up with gets a guess.
double draft_once(const Speculation& speculation, Engine::Workspace& work,
                  std::span<const Drafting> jobs) {
  const auto start = std::chrono::steady_clock::now();
  std::vector<Drafting> guessing;
  int64_t rows = 0;
  work.requests.clear();
  for (const Drafting& each : jobs) {
    const Guesses& guesses = each.job->guesses;
    Sequence& draft = *each.draft;
    if (guesses.are_drafted()) draft.extend(guesses.tokens().last(1));
    const int64_t end = std::min(draft.length(), draft.cached() + speculation.draft_rows);
    work.requests.push_back({&draft, end, end == draft.length() ? 1 : 0});
    rows += end - draft.cached();
    if (end == draft.length()) guessing.push_back(each);
  }
  // The models' tables may be padded to different sizes.
  const int64_t stride = speculation.draft->vocabulary();
  const auto width = static_cast<size_t>(std::min(stride, speculation.model.vocabulary()));
  float* logits = work.logits.reserve(std::ssize(guessing) * stride);
  work.step.run(work.requests, logits);

  const cpu::LayerKernels& kernels = work.step.kernels().layers;
  parallel_for(std::ssize(guessing), [&](int64_t i) {
    Job& job = *guessing[i].job;
    std::vector<Scored> scores;
    // With the model's own draw, it tends to the model's own token.
    const int32_t token =
        choose_and_score(kernels, {logits + i * stride, width}, guessing[i].draft->tokens(),
                         job.order.sampling, 0, scores);
    if (token == kNoToken) return;
    if (!job.guesses.are_drafted()) job.guesses.clear();
    job.guesses.add_drafted(token, std::exp(scores.front().log_probability));
  });
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  // Its unit of time is the model's step, so that it stays true while the draft is not run.
  if (rows <= 2 * std::ssize(guessing) && speculation.pace.is_known()) {
    work.pace.note(rows, taken.count() / speculation.pace.seconds(1));
  }
  return taken.count();
}

// Where a repeat is the likelier, it is kept: it costs nothing. Returns the seconds spent.
double run_draft(const Speculation& speculation, std::span<Job* const> all, Forecast forecast) {
  const Engine::Loan work = speculation.draft->borrow();
  const double per_row = speculation.pace.per_row();
  std::vector<Drafting> jobs;
  for (Job* job : all) {
    const Guesses& guesses = job->guesses;
    const bool has_better = guesses.size() > 0 && guesses.chance(1) >= guesses.chance_of_draft();
    if (auto& draft = job->caches.draft; draft && !has_better) jobs.push_back({job, &*draft});
  }
  work->pace.note_unused();
  double spent = 0;
  for (int64_t made = 0; !jobs.empty(); ++made) {
    const double steps = work->pace.is_known() ? work->pace.seconds(std::ssize(jobs)) : 0;
    const double each = steps * speculation.pace.seconds(1) / static_cast<double>(jobs.size());
    std::erase_if(jobs, [&](const Drafting& drafting) {
      const Guesses& guesses = drafting.job->guesses;
      const bool stalled = made > 0 && (!guesses.are_drafted() || guesses.size() < made);
      return stalled || made == room_for_guesses(*drafting.job, speculation.model.model) ||
             !forecast.gains_by(guesses.chance(made) * guesses.chance_of_draft(), per_row + each);
    });
    if (jobs.empty()) break;
    const double seconds = draft_once(speculation, *work, jobs);
    spent += seconds;
    forecast.add(0, seconds);
    for (const Drafting& drafting : jobs) {
      const Guesses& guesses = drafting.job->guesses;
      forecast.add(guesses.chance(guesses.size()), per_row);
    }
  }
  return spent;
}

}  // namespace

void speculate(const Speculation& speculation, std::span<Job* const> jobs) {
  const Pace& pace = speculation.pace;
  for (Job* job : jobs) {
    if (const int64_t room = room_for_guesses(*job, speculation.model.model); room > 0) {
      job->guesses.follow_repeat(job->tokens, room);
    }
  }
  if (jobs.empty() || !(pace.is_known() || speculation.eager)) return;
  Forecast forecast{static_cast<double>(jobs.size()), pace.seconds(std::ssize(jobs)),
                    speculation.eager};
  if (speculation.draft != nullptr) forecast.add(0, run_draft(speculation, jobs, forecast));

  // Rows go to the likeliest guesses first, for as long as each pays its way.
  const auto next_chance = [](const Job* job) {
    return job->rows > job->guesses.size() ? 0 : job->guesses.chance(job->rows);
  };
  for (;;) {
    Job* best = *std::max_element(jobs.begin(), jobs.end(), [&](const Job* a, const Job* b) {
      return next_chance(a) < next_chance(b);
    });
    const double chance = next_chance(best);
    if (chance == 0 || !forecast.gains_by(chance, pace.per_row())) return;
    forecast.add(chance, pace.per_row());
    ++best->rows;
  }
}

}  // namespace packmul::detail::lm
