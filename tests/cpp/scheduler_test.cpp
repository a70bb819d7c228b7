#include "decoder/scheduler.h"

#include <map>
#include <thread>

#include "small_model.h"

namespace packmul::test {
namespace {

using detail::lm::Finish;
using detail::lm::Limits;
using detail::lm::NewToken;
using detail::lm::Order;
using detail::lm::Scheduler;
using Tokens = std::vector<int32_t>;

constexpr int64_t kPage = detail::cpu::kPagePositions;

// A token at a time, with no scheduler.
Tokens plainly(const lm::Decoder& decoder, const Order& order) {
  lm::Cache cache = decoder.make_cache();
  Tokens made;
  for (Tokens next = order.prompt; std::ssize(made) < order.most_new_tokens;) {
    const lm::Feed feed{&cache, next};
    decoder.next_tokens({&feed, 1}, {&order.sampling, 1}, {&made.emplace_back(), 1});
    if (std::count(order.end_tokens.begin(), order.end_tokens.end(), made.back()) > 0) break;
    next = {made.back()};
  }
  return made;
}

struct Log {
  void step(Scheduler& scheduler) {
    ++steps;
    for (const NewToken& made : scheduler.step()) {
      EXPECT_EQ(finished_at.count(made.job), 0U);
      tokens[made.job].push_back(made.token);
      reused[made.job] = made.reused;
      if (made.finish != Finish::kNotYet) finished_at[made.job] = steps;
    }
  }
  void finish(Scheduler& scheduler) {
    while (scheduler.jobs() > 0) step(scheduler);
  }

  int64_t steps = 0;
  std::map<int64_t, Tokens> tokens;
  std::map<int64_t, int64_t> reused;
  std::map<int64_t, int64_t> finished_at;
};

class Scheduling : public testing::Test {
 protected:
  void TearDown() override { set_num_threads(0); }

  Tokens text(int64_t count, Tokens start = {}) {
    while (std::ssize(start) < count) {
      start.push_back(static_cast<int32_t>(random_() % SmallModel::kVocabulary));
    }
    return start;
  }

  static int64_t page_bytes(const lm::Decoder& decoder) {
    Scheduler scheduler(decoder, nullptr, {});
    scheduler.add({.prompt = {1}, .most_new_tokens = 2});
    scheduler.step();
    return scheduler.cache_bytes();
  }

  std::mt19937 random_{2};
  SmallModel small_{Precision::kFast, 2, 1, 10, 40};
  lm::Decoder decoder_{small_.model};
};

// Jobs share prefixes, arrive late, are cancelled, and lose their caches for want of memory. They
// cross a page's end and LongRoPE's boundary while they guess.
TEST_F(Scheduling, NeverChangesAToken) {
  small_.model.layers[0].rope = lm::Rope{.dimensions = 4,
                                         .scaling = lm::RopeScaling::kLongRope,
                                         .original_context = 30,
                                         .short_factor = {1, 1},
                                         .long_factor = {3, 7}};
  const lm::Decoder decoder(small_.model);
  small_.model.precision = Precision::kExact;
  small_.model.context = kPage + 20;
  const lm::Decoder draft(small_.model);

  const Tokens shared = text(kPage - 8);
  std::vector<Order> orders;
  std::vector<Tokens> expected;
  for (const int64_t length : {kPage - 6, int64_t{22}, kPage - 2, int64_t{1}, int64_t{35}}) {
    const Tokens start(shared.begin(), shared.begin() + std::min(length - 1, kPage - 8));
    const float temperature = orders.size() % 2 == 0 ? 0 : 0.7F;
    orders.push_back({.prompt = text(length, start),
                      .sampling{1.3F, temperature, 0, 0.9F, 0, random_()},
                      .most_new_tokens = 24});
    if (length == 35) orders.back().end_tokens = {plainly(decoder, orders.back())[9]};
    expected.push_back(plainly(decoder, orders.back()));
  }

  for (int round = 0; round < 4; ++round) {
    const lm::Decoder* guesser = round % 2 == 0 ? nullptr : &draft;
    const int64_t page = page_bytes(decoder) + (guesser != nullptr ? page_bytes(draft) : 0);
    const Limits limits{.running = 2 + round,
                        .kept = round,
                        .cache_bytes = (round < 2 ? 3 : 50) * page,
                        .prompt_rows = 11 + 20 * round,
                        .eager = round != 2};
    Scheduler scheduler(decoder, guesser, limits);
    set_num_threads(1 + round);
    Log log;
    std::vector<int64_t> jobs;
    for (const Order& order : orders) {
      jobs.push_back(scheduler.add(order));
      const int64_t abandoned = scheduler.add(order);
      for (auto steps = random_() % 3; steps > 0; --steps) log.step(scheduler);
      scheduler.cancel(abandoned);
    }
    while (scheduler.jobs() > 0) {
      log.step(scheduler);
      ASSERT_LE(scheduler.cache_bytes(), limits.cache_bytes);
    }
    for (size_t i = 0; i < jobs.size(); ++i) EXPECT_EQ(log.tokens[jobs[i]], expected[i]) << round;
  }
}

TEST_F(Scheduling, RightGuessesSaveSteps) {
  const auto steps = [&](const lm::Decoder* draft, const Order& order) {
    Scheduler scheduler(decoder_, draft, {.eager = true});
    const int64_t job = scheduler.add(order);
    Log log;
    log.finish(scheduler);
    EXPECT_EQ(log.tokens[job], plainly(decoder_, order));
    return log.steps;
  };
  // Random weights soon repeat themselves, unless they are sampled.
  Order order{.prompt = text(4), .most_new_tokens = 65};
  EXPECT_LT(steps(nullptr, order), 33);
  order.sampling.temperature = 5;
  EXPECT_GT(steps(nullptr, order), 33);
  const lm::Decoder twin(small_.model);
  EXPECT_LT(steps(&twin, order), 10);
  order.speculate = false;
  EXPECT_EQ(steps(&twin, order), 65);
}

TEST_F(Scheduling, PrefixesAreReadOnce) {
  Scheduler scheduler(decoder_, nullptr, {.kept = 2});
  const Tokens start = text(50);
  const Tokens first = text(60, start);
  Tokens second = text(60, start);
  second[50] = (first[50] + 1) % SmallModel::kVocabulary;
  Log log;
  scheduler.add({.prompt = first, .most_new_tokens = 3});
  scheduler.add({.prompt = second, .most_new_tokens = 3});
  log.finish(scheduler);
  Tokens next_turn = first;
  next_turn.insert(next_turn.end(), log.tokens[0].begin(), log.tokens[0].end());
  scheduler.add({.prompt = text(70, next_turn)});
  scheduler.add({.prompt = second});
  log.finish(scheduler);
  EXPECT_EQ(log.reused, (std::map<int64_t, int64_t>{{0, 0}, {1, 50}, {2, 62}, {3, 59}}));
  EXPECT_EQ(scheduler.cache_bytes(), 2 * page_bytes(decoder_));
}

TEST_F(Scheduling, ALongPromptHoldsUpNoOther) {
  Scheduler scheduler(decoder_, nullptr, {.prompt_rows = 8});
  Log log;
  const int64_t early =
      scheduler.add({.prompt = text(2), .most_new_tokens = 9, .speculate = false});
  log.step(scheduler);
  const int64_t longer = scheduler.add({.prompt = text(120)});
  const int64_t late = scheduler.add({.prompt = text(5)});
  log.finish(scheduler);
  EXPECT_EQ(log.finished_at[late], 2);
  EXPECT_EQ(log.finished_at[early], 9);
  EXPECT_GT(log.finished_at[longer], 9);
}

TEST_F(Scheduling, ASharedStartIsNotWaitedForBehindLongPrompts) {
  Scheduler scheduler(decoder_, nullptr, {.prompt_rows = 32});
  const Tokens start = text(40);
  scheduler.add({.prompt = text(200)});
  scheduler.add({.prompt = text(250, start)});
  const int64_t shortest = scheduler.add({.prompt = text(45, start)});
  const std::vector<NewToken> made = scheduler.step();
  ASSERT_EQ(made.size(), 1U);
  EXPECT_EQ(made[0].job, shortest);
}

TEST_F(Scheduling, AJobThatMustWaitKeepsItsPrefix) {
  Scheduler scheduler(decoder_, nullptr, {.kept = 2, .cache_bytes = 2 * page_bytes(decoder_)});
  const Tokens start = text(20);
  Log log;
  scheduler.add({.prompt = start});
  log.finish(scheduler);
  const int64_t first = scheduler.add({.prompt = text(3), .most_new_tokens = 5});
  const int64_t second = scheduler.add({.prompt = text(kPage + 1, start)});
  log.finish(scheduler);
  EXPECT_GT(log.finished_at[second], log.finished_at[first]);
  EXPECT_EQ(log.reused[second], 20);
}

TEST_F(Scheduling, AStepThatThrowsLosesNothing) {
  const lm::Decoder twin(small_.model);
  Scheduler scheduler(decoder_, &twin, {.prompt_rows = 8, .eager = true});
  const Order order{.prompt = text(40), .sampling{.temperature = 5}, .most_new_tokens = 30};
  const int64_t job = scheduler.add(order);
  set_num_threads(1);
  Log log;
  // In the prompt, at the first token, and among the guesses.
  for (int step = 0; step < 3; ++step) {
    log.step(scheduler);
    const detail::Polling polling([] { throw std::runtime_error("interrupted"); });
    std::this_thread::sleep_for(std::chrono::milliseconds(110));
    EXPECT_THROW(scheduler.step(), std::runtime_error);
  }
  log.finish(scheduler);
  EXPECT_EQ(log.tokens[job], plainly(decoder_, order));
}

TEST_F(Scheduling, ScoresAreTheModelsOwn) {
  const Tokens prompt = text(6);
  small_.model.precision = Precision::kExact;
  const lm::Decoder exact(small_.model);
  const std::vector<float> all = small_.reference(prompt);
  std::vector<float> logits(all.end() - SmallModel::kVocabulary, all.end());
  double total = 0;
  for (const float logit : logits) total += std::exp(logit);

  Scheduler scheduler(exact, nullptr, {});
  scheduler.add({.prompt = prompt, .sampling{2, 3}, .alternatives = 50});
  const NewToken made = scheduler.step().at(0);
  ASSERT_EQ(std::ssize(made.scores), 1 + SmallModel::kVocabulary);
  EXPECT_EQ(made.scores[0].token, made.token);
  for (size_t i = 0; i < made.scores.size(); ++i) {
    const auto [token, score] = made.scores[i];
    EXPECT_NEAR(score, logits[token] - std::log(total), 1e-4);
    EXPECT_TRUE(i < 2 || score <= made.scores[i - 1].log_probability);
  }
}

TEST_F(Scheduling, RefusesWhatCannotFit) {
  const int64_t page = page_bytes(decoder_);
  EXPECT_THROW(Scheduler(decoder_, nullptr, {.cache_bytes = page - 1}), std::invalid_argument);
  Scheduler scheduler(decoder_, nullptr, {.cache_bytes = 2 * page + 1});
  EXPECT_EQ(scheduler.context(), 2 * kPage);
  for (const Order& order : {Order{.prompt = {}}, Order{.prompt = {SmallModel::kVocabulary}},
                             Order{.prompt = {1}, .most_new_tokens = 2 * kPage}}) {
    EXPECT_THROW(scheduler.add(order), std::invalid_argument);
  }
  EXPECT_TRUE(scheduler.step().empty());
}

TEST(Pace, LearnsWhatARowCostsWhileTheMachineSlows) {
  for (const double share : {0.05, 0.6}) {
    detail::lm::Pace pace;
    double one_row = 0.01;
    for (int64_t step = 0; step < 200; ++step, one_row *= 1.005) {
      const int64_t rows = 1 + step * step % 7;
      pace.note(rows, one_row * (1 + share * static_cast<double>(rows - 1)));
    }
    EXPECT_NEAR(pace.per_row() / pace.seconds(1), share, 0.03);
    EXPECT_NEAR(pace.seconds(1) / one_row, 1, 0.1);
  }
}

}  // namespace
}  // namespace packmul::test
