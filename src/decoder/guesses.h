// Guesses at a sequence's next tokens, and how often such guesses have proved right.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace packmul::detail::lm {

/// With the newest token, 16 rows. Past that, a row costs what it does in a prompt.
inline constexpr int64_t kMostGuesses = 15;

/// A share of successes, which starts from a prior and forgets the distant past.
class Odds {
 public:
  constexpr explicit Odds(float prior) : prior_(prior) {}

  float chance() const { return (right_ + kWeightOfPrior * prior_) / (tried_ + kWeightOfPrior); }
  void fade() {
    right_ *= kMemory;
    tried_ *= kMemory;
  }
  void note(bool right) {
    fade();
    right_ += right ? 1 : 0;
    tried_ += 1;
  }

 private:
  static constexpr float kWeightOfPrior = 4;
  static constexpr float kMemory = 0.97F;

  float prior_;
  float right_ = 0;
  float tried_ = 0;
};

/// A chain of guesses, each of which matters only if those before it are right. They are graded by
/// their evidence, and each grade has odds of its own.
class Guesses {
 public:
  int64_t size() const { return std::ssize(tokens_); }
  std::span<const int32_t> tokens() const { return tokens_; }
  /// That the first `count` are all right.
  float chance(int64_t count) const;
  /// That the draft model's next guess will be, if those before it are.
  float chance_of_draft() const { return of_draft_.chance(); }
  bool are_drafted() const { return !grades_.empty() && grades_.front() >= kRepeatGrades; }

  void clear();
  /// Guesses up to `most` tokens: those that followed the longest earlier copy of the end of
  /// `text`.
  void follow_repeat(std::span<const int32_t> text, int64_t most);
  void add_drafted(int32_t token, float probability);
  /// Learns from the true tokens, which also judge a guess that was not worth a row.
  void learn(std::span<const int32_t> truth);

 private:
  static constexpr int kRepeatGrades = 7;

  std::vector<int32_t> tokens_;
  std::vector<int> grades_;
  // Repeats by their length, and then drafts by their probability. The priors are SmolLM2's.
  std::array<Odds, kRepeatGrades + 4> odds_{Odds(0.15F), Odds(0.3F),  Odds(0.45F), Odds(0.6F),
                                            Odds(0.7F),  Odds(0.85F), Odds(0.95F), Odds(0.35F),
                                            Odds(0.55F), Odds(0.75F), Odds(0.92F)};
  Odds of_draft_{0.7F};
};

}  // namespace packmul::detail::lm
