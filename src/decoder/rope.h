#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "decoder/weights.h"

namespace packmul::detail::lm {

/// The angles that a `Rope` turns each position by.
class Rotation {
 public:
  explicit Rotation(const Rope& rope);

  int64_t pairs() const { return std::ssize(frequencies_[0]); }
  /// Writes `pairs()` cosines and then as many sines, each times the attention factor.
  void angles(int64_t position, bool is_long, float* out) const;

 private:
  // Radians for each position: in a short sequence, and in one past LongRoPE's original context.
  std::array<std::vector<float>, 2> frequencies_;
  float gain_;
};

}  // namespace packmul::detail::lm
