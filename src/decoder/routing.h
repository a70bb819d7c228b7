#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "cpu/schedule.h"

namespace packmul::detail::lm {

/// Which experts each row of a step goes to. Each choice gets a *slot*, and slots are in order of
/// expert, so that an expert's rows are consecutive.
class Routing {
 public:
  struct Choice {
    int64_t expert;
    int64_t slot;
    float weight;
  };

  void begin(int64_t rows, int64_t experts, int64_t active);
  /// Overwrites `scores`. The lower of tied experts wins. Threads may take different rows at once.
  void choose(const cpu::LayerKernels& kernels, int64_t row, float* scores, bool normalize);
  /// After every row has chosen.
  void assign_slots();

  /// Best first.
  std::span<const Choice> choices(int64_t row) const {
    return std::span(choices_).subspan(row * active_, active_);
  }
  int64_t slots() const { return std::ssize(choices_); }
  std::span<const cpu::Segment> segments() const { return segments_; }

 private:
  int64_t active_ = 0;
  std::vector<Choice> choices_;
  std::vector<cpu::Segment> segments_;
};

}  // namespace packmul::detail::lm
