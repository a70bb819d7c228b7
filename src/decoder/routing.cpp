#include "decoder/routing.h"

#include <algorithm>
#include <utility>

namespace packmul::detail::lm {

void Routing::begin(int64_t rows, int64_t experts, int64_t active) {
  active_ = active;
  choices_.resize(rows * active);
  segments_.resize(experts);
}

void Routing::choose(const cpu::LayerKernels& kernels, int64_t row, float* scores, bool normalize) {
  const int64_t experts = std::ssize(segments_);
  const std::span<Choice> own = std::span(choices_).subspan(row * active_, active_);
  const float all =
      kernels.exponentiate(scores, kernels.greatest(scores, experts), 1, experts, scores);
  float chosen = 0;
  for (Choice& choice : own) {
    // If the scores are NaN, none is found. Any expert will do, as the weight is NaN too.
    const float best = kernels.greatest(scores, experts);
    choice.expert = std::find(scores, scores + experts - 1, best) - scores;
    choice.weight = best;
    chosen += best;
    scores[choice.expert] = -1;
  }
  for (Choice& choice : own) choice.weight /= normalize ? chosen : all;
}

void Routing::assign_slots() {
  for (cpu::Segment& segment : segments_) segment.rows = 0;
  for (Choice& choice : choices_) choice.slot = segments_[choice.expert].rows++;
  for (int64_t expert = 0, first = 0; expert < std::ssize(segments_); ++expert) {
    cpu::Segment& segment = segments_[expert];
    segment.first_row = std::exchange(first, first + segment.rows);
    segment.matrix = expert;
  }
  for (Choice& choice : choices_) choice.slot += segments_[choice.expert].first_row;
}

}  // namespace packmul::detail::lm
