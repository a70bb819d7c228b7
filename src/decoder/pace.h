// What a step costs on this machine, as it is now.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace packmul::detail::lm {

/// A step takes the time of one row, and some share of that for each row more. The share is learnt
/// from the differences between consecutive steps, so a machine or a context that slowly changes
/// does not distort it.
class Pace {
 public:
  /// The first steps are slow, for their cold caches and new memory.
  bool is_known() const { return steps_ >= 3; }
  double per_row() const { return one_row_ * share(); }
  double seconds(int64_t rows) const { return one_row_ * relative(rows); }

  void note(int64_t rows, double seconds) {
    constexpr double kMemory = 0.97;
    shares_ *= kMemory;
    weight_ *= kMemory;
    if (is_known() && rows != last_rows_) {
      const auto more = static_cast<double>(rows - last_rows_);
      shares_ +=
          std::abs(more) * std::clamp((seconds - last_seconds_) / more / one_row_, -0.5, 1.0);
      weight_ += std::abs(more);
    }
    last_rows_ = rows;
    last_seconds_ = seconds;
    // A step that lost its core for a while says little about the next.
    const double one_row = seconds / relative(rows);
    if (is_known()) {
      one_row_ += (std::min(one_row, 2 * one_row_) - one_row_) / 4;
    } else {
      one_row_ = steps_++ == 0 ? one_row : std::min(one_row, one_row_);
    }
    unused_ = 0;
  }

  /// For a model that runs only if it is quick enough: in the end, it is timed afresh.
  void note_unused() {
    if (++unused_ == 4096) *this = {};
  }

 private:
  double share() const {
    constexpr double kUsual = 0.25;  // on two cores, it is from 0.15 to 0.3
    constexpr double kWeightOfUsual = 4;
    return std::max((shares_ + kWeightOfUsual * kUsual) / (weight_ + kWeightOfUsual), 0.03);
  }
  double relative(int64_t rows) const { return 1 + share() * static_cast<double>(rows - 1); }

  int steps_ = 0;
  int unused_ = 0;
  double one_row_ = 0;
  double shares_ = 0;
  double weight_ = 0;
  int64_t last_rows_ = 0;
  double last_seconds_ = 0;
};

}  // namespace packmul::detail::lm
