#include <thread>

#include "base/threads.h"
#include "small_model.h"

namespace packmul::test {
namespace {

using Tokens = std::vector<int32_t>;
constexpr int64_t kVocabulary = SmallModel::kVocabulary;

Tokens random_tokens(int64_t count, std::mt19937& random) {
  Tokens tokens(count);
  for (int32_t& token : tokens) token = static_cast<int32_t>(random() % kVocabulary);
  return tokens;
}

std::vector<float> forward(const lm::Decoder& decoder, const std::vector<lm::Feed>& feeds) {
  int64_t rows = 0;
  for (const lm::Feed& feed : feeds) rows += feed.outputs;
  const GuardedArray logits(DType::kFloat32, {rows, kVocabulary});
  decoder.forward(feeds, logits.out);
  return to_floats(logits.view());
}

std::vector<float> all_logits(const lm::Decoder& decoder, const Tokens& tokens) {
  lm::Cache cache = decoder.make_cache();
  return forward(decoder, {{&cache, tokens, std::ssize(tokens)}});
}

class Decoder : public testing::Test {
 protected:
  void TearDown() override { set_num_threads(0); }

  std::mt19937 random_{1};
};

TEST_F(Decoder, AgreesWithPlainArithmetic) {
  struct Case {
    int64_t heads, kv_heads, head_size, window, tokens;
  };
  for (const Case& c : {Case{2, 1, 10, 40, 300}, {1, 1, 88, 0, 70}, {14, 2, 4, 3, 9}}) {
    const SmallModel small(Precision::kExact, c.heads, c.kv_heads, c.head_size, c.window);
    const lm::Decoder decoder(small.model);
    const Tokens tokens = random_tokens(c.tokens, random_);
    const std::vector<float> expected = small.reference(tokens);
    for_each_isa([&] {
      const std::vector<float> actual = all_logits(decoder, tokens);
      for (size_t i = 0; i < actual.size(); ++i) ASSERT_NEAR(actual[i], expected[i], 1e-4) << i;
    });
  }
}

// Sequences go in together, in pieces of any size, and now and then take a wrong turn and go back.
TEST_F(Decoder, TheSameBitsHoweverTheyAreRun) {
  for (const Precision precision : {Precision::kFast, Precision::kExact}) {
    const SmallModel small(precision, 3, 1, 18, precision == Precision::kFast ? 20 : 258);
    const lm::Decoder decoder(small.model);
    const std::vector<Tokens> all{random_tokens(290, random_), random_tokens(30, random_),
                                  random_tokens(5, random_)};
    for_each_isa([&] {
      set_num_threads(1);
      std::vector<std::vector<float>> expected(all.size());
      for (size_t i = 0; i < all.size(); ++i) expected[i] = all_logits(decoder, all[i]);
      std::vector<lm::Cache> caches(all.size(), decoder.make_cache());
      while (caches[0].tokens().size() < all[0].size()) {
        set_num_threads(1 + static_cast<int>(random_() % 4));
        std::vector<lm::Feed> feeds;
        std::vector<float> wanted;
        for (size_t i = 0; i < all.size(); ++i) {
          const int64_t done = std::ssize(caches[i].tokens());
          const int64_t most = random_() % 2 == 0 ? 3 : 40;
          const int64_t count = std::min<int64_t>(1 + random_() % most, std::ssize(all[i]) - done);
          if (count == 0) continue;
          lm::Cache copy = caches[i];
          forward(decoder, {{random_() % 2 == 0 ? &copy : &caches[i], Tokens{3, 4}, 0}});
          caches[i].truncate(done);
          const int64_t outputs = random_() % (count + 1);
          feeds.push_back({&caches[i], std::span(all[i]).subspan(done, count), outputs});
          const auto end = expected[i].begin() + (done + count) * kVocabulary;
          wanted.insert(wanted.end(), end - outputs * kVocabulary, end);
        }
        ASSERT_TRUE(same_bits(forward(decoder, feeds), wanted));
      }
    });
  }
}

TEST_F(Decoder, ACopyKeepsWhatItsOriginalOverwrites) {
  const SmallModel small(Precision::kFast, 2, 2, 16, 0);
  const lm::Decoder decoder(small.model);
  lm::Cache cache = decoder.make_cache();
  forward(decoder, {{&cache, Tokens{1, 2, 3}}});
  lm::Cache copy = cache;
  cache.truncate(1);
  std::vector<float> other;
  std::thread beside([&] { other = forward(decoder, {{&cache, Tokens{9, 9}}}); });
  const std::vector<float> logits = forward(decoder, {{&copy, Tokens{4}}});
  beside.join();
  EXPECT_TRUE(same_bits(
      logits, std::span<const float>(all_logits(decoder, {1, 2, 3, 4})).last(kVocabulary)));
  EXPECT_TRUE(
      same_bits(other, std::span<const float>(all_logits(decoder, {1, 9, 9})).last(kVocabulary)));
  EXPECT_EQ(cache.nbytes(), 2 * 2 * 2 * 256 * 16 * 2);
  cache.truncate(0);
  EXPECT_EQ(cache.nbytes(), 0);
}

TEST_F(Decoder, NaNReachesOnlyLaterTokensOfItsOwnSequence) {
  SmallModel small(Precision::kFast, 2, 1, 16, 0);
  const Array table = gaussian({kVocabulary, SmallModel::kHidden}, 0);
  table.data<float>()[0] = detail::kNaN;
  small.model.embedding = table.view();
  const lm::Decoder decoder(small.model);
  for_each_isa([&] {
    const std::vector<float> clean = all_logits(decoder, {5, 6});
    std::vector<lm::Cache> caches(2, decoder.make_cache());
    const auto logits =
        forward(decoder, {{caches.data(), Tokens{5, 6, 0, 7}, 4}, {&caches[1], Tokens{5, 6}, 2}});
    EXPECT_TRUE(same_bits(std::span(logits).first(clean.size()), clean));
    EXPECT_TRUE(same_bits(std::span(logits).last(clean.size()), clean));
    EXPECT_TRUE(std::isnan(logits[2 * kVocabulary]) && std::isnan(logits[3 * kVocabulary]));
    Tokens next(2);
    decoder.next_tokens(std::vector<lm::Feed>{{caches.data(), Tokens{5}}, {&caches[1], Tokens{5}}},
                        std::vector<lm::Sampling>(2), next);
    EXPECT_TRUE(next[0] == lm::kNoToken && next[1] >= 0);
    caches[0].truncate(1);
    EXPECT_TRUE(same_bits(forward(decoder, {{caches.data(), Tokens{6}}}),
                          std::span(clean).last(kVocabulary)));
  });
}

TEST_F(Decoder, AFailedStepLeavesItsCachesAsTheyWere) {
  const SmallModel small(Precision::kFast, 2, 1, 16, 0);
  const lm::Decoder decoder(small.model);
  lm::Cache cache = decoder.make_cache();
  lm::Cache foreign = lm::Decoder(small.model).make_cache();
  forward(decoder, {{&cache, Tokens{1, 2}}});
  const auto error = [&](const std::vector<lm::Feed>& feeds) {
    return error_of([&] { forward(decoder, feeds); });
  };
  EXPECT_EQ(error({{&cache, Tokens{3, 37}}}),
            "decoder: token ids must be from 0 to 36, but index 1 has 37");
  EXPECT_EQ(error({{&cache, Tokens(999)}}),
            "decoder: 1001 tokens are more than the context of 1000");
  EXPECT_EQ(error({{&cache, Tokens{3}, 2}}), "decoder: 1 tokens can't give 2 rows of logits");
  EXPECT_EQ(error({{&cache, Tokens{}}}), "decoder: there are no tokens to read");
  EXPECT_EQ(error({{&foreign, Tokens{3}}}), "decoder: a feed needs a cache that this decoder made");
  EXPECT_EQ(error({{&cache, Tokens{3}}, {&cache, Tokens{3}}}),
            "decoder: two feeds of one step have the same cache");
  EXPECT_EQ(error_of([&] { cache.truncate(3); }),
            "truncate: the length must be from 0 to 2, not 3");
  {
    const detail::Polling interruption([] { throw Error("interrupted"); });
    std::this_thread::sleep_for(std::chrono::milliseconds(110));
    EXPECT_EQ(error({{&cache, Tokens(20)}}), "interrupted");
  }
  EXPECT_TRUE(same_bits(forward(decoder, {{&cache, Tokens{3}}}),
                        std::span<const float>(all_logits(decoder, {1, 2, 3})).last(kVocabulary)));
}

TEST_F(Decoder, AModelWhoseShapesDisagreeIsRefused) {
  const SmallModel small(Precision::kFast, 2, 1, 16, 0);
  const auto error = [&](const auto& change) {
    lm::Model model = small.model;
    change(model);
    return error_of([&] { const lm::Decoder decoder(model); });
  };
  EXPECT_EQ(error([](lm::Model& m) { m.layers[1].qkv.pop_back(); }),
            "decoder: layer 1's qkv has 48 outputs, but must have 64");
  EXPECT_EQ(error([](lm::Model& m) { m.gating = lm::Gating::kNone; }),
            "decoder: layer 0's down has 35 inputs, but must have 70");
  EXPECT_EQ(error([](lm::Model& m) { m.active_experts = 4; }),
            "decoder: the number of active experts must be from 1 to 3, not 4");
  EXPECT_EQ(error([](lm::Model& m) { m.head_size = 513; }),
            "decoder: the size of a head must be from 1 to 512, not 513");
  EXPECT_NE(error([](lm::Model& m) { m.layers[1].router.reset(); }).find("must have 2 axes"),
            std::string::npos);
  EXPECT_NE(error([](lm::Model& m) { m.final_norm = {}; }).find("final norm"), std::string::npos);
}

TEST_F(Decoder, NextTokensSamplesItsOwnLogits) {
  const SmallModel small(Precision::kFast, 2, 1, 16, 0);
  const lm::Decoder decoder(small.model);
  const std::vector<Tokens> prompts{{1, 2, 3}, {4}, {5, 5, 6, 7, 8}};
  const std::vector<lm::Sampling> samplings{
      {}, {.temperature = 9, .seed = 3}, {.repetition_penalty = 9, .temperature = 9, .top_k = 9}};
  std::vector<lm::Cache> caches(3, decoder.make_cache());
  std::vector<lm::Feed> feeds(3);
  const std::array<int64_t, 3> outputs{1, 0, 4};
  for (size_t i = 0; i < 3; ++i) feeds[i] = {&caches[i], prompts[i], outputs.at(i)};
  Tokens tokens(5);
  decoder.next_tokens(feeds, samplings, tokens);
  Tokens expected;
  for (size_t i = 0; i < 3; ++i) {
    for (auto end = prompts[i].end() - outputs.at(i); end != prompts[i].end();) {
      const Tokens read(prompts[i].begin(), ++end);
      const std::vector<float> logits = all_logits(decoder, read);
      expected.push_back(lm::sample(std::span(logits).last(kVocabulary), read, samplings[i]));
    }
  }
  EXPECT_EQ(tokens, expected);
}

TEST_F(Decoder, AFeedMayBeTheTokensOfACacheInTheSameStep) {
  const SmallModel small(Precision::kFast, 2, 1, 16, 0);
  const lm::Decoder decoder(small.model);
  std::vector<lm::Cache> caches(2, decoder.make_cache());
  forward(decoder, {{caches.data(), Tokens{1, 2}}});
  forward(decoder, {{caches.data(), caches[0].tokens()}, {&caches[1], caches[0].tokens()}});
  EXPECT_EQ(Tokens(caches[0].tokens().begin(), caches[0].tokens().end()), (Tokens{1, 2, 1, 2}));
  EXPECT_EQ(Tokens(caches[1].tokens().begin(), caches[1].tokens().end()), (Tokens{1, 2}));
}

}  // namespace
}  // namespace packmul::test
