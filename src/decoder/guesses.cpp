#include "decoder/guesses.h"

#include <algorithm>

namespace packmul::detail::lm {
namespace {

// Where each grade but the first begins.
constexpr std::array<int64_t, 6> kRepeatLengths{2, 3, 4, 5, 8, 16};
constexpr std::array kProbabilities{0.3F, 0.6F, 0.9F};

template <class T, size_t N>
int grade_of(const std::array<T, N>& bounds, T value) {
  return static_cast<int>(std::upper_bound(bounds.begin(), bounds.end(), value) - bounds.begin());
}

struct Repeat {
  int64_t end = 0;
  int64_t length = 0;
};

// The latest of the longest. A scan costs far less than the step's attention over the same tokens.
Repeat find_repeat(std::span<const int32_t> text) {
  constexpr int64_t kLongEnough = 32;
  const int64_t size = std::ssize(text);
  Repeat best;
  for (int64_t end = size - 1; end > best.length && best.length < kLongEnough; --end) {
    const int64_t most = std::min(end, kLongEnough);
    int64_t length = 0;
    while (length < most && text[end - 1 - length] == text[size - 1 - length]) ++length;
    if (length > best.length) best = {end, length};
  }
  return best;
}

}  // namespace

float Guesses::chance(int64_t count) const {
  float product = 1;
  for (int64_t i = 0; i < count; ++i) product *= odds_[grades_[i]].chance();
  return product;
}

void Guesses::clear() {
  tokens_.clear();
  grades_.clear();
}

void Guesses::follow_repeat(std::span<const int32_t> text, int64_t most) {
  static_assert(kRepeatLengths.size() + 1 == kRepeatGrades);
  clear();
  const auto [end, length] = find_repeat(text);
  for (int64_t i = 0; length > 0 && i < most; ++i) {
    const int64_t past_text = end + i - std::ssize(text);  // a short period repeats again
    const int32_t token = past_text < 0 ? text[end + i] : tokens_[past_text];
    tokens_.push_back(token);
    grades_.push_back(grade_of(kRepeatLengths, length + i));
  }
}

void Guesses::add_drafted(int32_t token, float probability) {
  tokens_.push_back(token);
  grades_.push_back(kRepeatGrades + grade_of(kProbabilities, probability));
}

void Guesses::learn(std::span<const int32_t> truth) {
  // So that a draft model that has done badly gets another try.
  if (!are_drafted()) of_draft_.fade();
  for (int64_t i = 0; i < std::min<int64_t>(size(), std::ssize(truth)); ++i) {
    const bool right = tokens_[i] == truth[i];
    odds_[grades_[i]].note(right);
    if (are_drafted()) of_draft_.note(right);
  }
}

}  // namespace packmul::detail::lm
