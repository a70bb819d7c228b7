#pragma once

#include <cstdint>

namespace packmul::detail {

/// One last place of the scales' mean changes their nested codes, so this sums in the order of
/// PyTorch on x86: rows of four 8-lane vectors go into a cascade, whose levels carry after 16
/// additions.
inline float mean_as_torch(const float* values, int64_t count) {
  const int lanes = count < 8 ? 1 : 8;
  const int width = 4 * lanes;
  const auto add = [](float* sum, const float* terms, int terms_count) {
    for (int j = 0; j < terms_count; ++j) sum[j] += terms[j];
  };
  float levels[4][32]{};
  int64_t next = 0;
  for (int64_t row = 1; next + width <= count; ++row, next += width) {
    add(levels[0], values + next, width);
    for (int level = 1, period = 16; level < 4 && row % period == 0; ++level, period *= 16) {
      add(levels[level], levels[level - 1], width);
      for (float& carried : levels[level - 1]) carried = 0;
    }
  }
  float* sum = levels[0];
  for (int level = 1; level < 4; ++level) add(sum, levels[level], width);
  for (; next + lanes <= count; next += lanes) add(sum, values + next, lanes);
  for (int vector = 1; vector < 4; ++vector) add(sum, sum + vector * lanes, lanes);
  float total = 0;
  for (; next < count; ++next) total += values[next];
  for (int j = 0; j < lanes; ++j) total += sum[j];
  return total / static_cast<float>(count > 0 ? count : 1);
}

}  // namespace packmul::detail
