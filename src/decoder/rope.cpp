#include "decoder/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace packmul::detail::lm {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

// YaRN leaves alone the pairs that turn often within the original context, slows those that turn
// seldom, and blends along a ramp between.
double yarn_share(const Rope& rope, int64_t pair) {
  const auto dimensions = static_cast<double>(rope.dimensions);
  const auto pair_turning = [&](double times) {
    return dimensions / 2 * std::log(rope.original_context / (times * kTurn)) /
           std::log(rope.theta);
  };
  double first = pair_turning(rope.beta_fast);
  double last = pair_turning(rope.beta_slow);
  first = std::max(rope.truncate ? std::floor(first) : first, 0.0);
  last = std::min(rope.truncate ? std::ceil(last) : last, dimensions - 1);
  return std::clamp((pair - first) / (first == last ? 0.001 : last - first), 0.0, 1.0);
}

// Llama 3 does the same, with a ramp over the number of turns.
double llama3_share(const Rope& rope, double frequency) {
  const double turns = rope.original_context * frequency / kTurn;
  if (turns >= rope.high_freq_factor) return 0;
  if (turns <= rope.low_freq_factor) return 1;
  return (rope.high_freq_factor - turns) / (rope.high_freq_factor - rope.low_freq_factor);
}

double frequency_of(const Rope& rope, int64_t pair, bool is_long) {
  const double plain = std::pow(rope.theta, -2.0 * pair / rope.dimensions);
  const double slowed = plain / rope.factor;
  switch (rope.scaling) {
    case RopeScaling::kLinear: return slowed;
    case RopeScaling::kLlama3: return std::lerp(plain, slowed, llama3_share(rope, plain));
    case RopeScaling::kYarn: return std::lerp(plain, slowed, yarn_share(rope, pair));
    case RopeScaling::kLongRope:
      return plain / (is_long ? rope.long_factor : rope.short_factor)[pair];
    default: return plain;
  }
}

double usual_gain(const Rope& rope) {
  const double stretch = std::log(std::max(rope.factor, 1.0));
  switch (rope.scaling) {
    case RopeScaling::kYarn:
      return (1 + 0.1 * rope.mscale * stretch) / (1 + 0.1 * rope.mscale_all_dim * stretch);
    case RopeScaling::kLongRope: return std::sqrt(1 + stretch / std::log(rope.original_context));
    default: return 1;
  }
}

}  // namespace

Rotation::Rotation(const Rope& rope)
    : gain_(static_cast<float>(rope.attention_factor.value_or(usual_gain(rope)))) {
  for (const bool is_long : {false, true}) {
    for (int64_t pair = 0; pair < rope.dimensions / 2; ++pair) {
      frequencies_.at(is_long).push_back(static_cast<float>(frequency_of(rope, pair, is_long)));
    }
  }
}

void Rotation::angles(int64_t position, bool is_long, float* out) const {
  for (int64_t pair = 0; pair < pairs(); ++pair) {
    // In float32, as the models were trained.
    const float angle = static_cast<float>(position) * frequencies_.at(is_long)[pair];
    out[pair] = std::cos(angle) * gain_;
    out[pairs() + pair] = std::sin(angle) * gain_;
  }
}

}  // namespace packmul::detail::lm
