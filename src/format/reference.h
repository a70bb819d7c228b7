// The scalar reference that every kernel is tested against: slow, and plainly right.
#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

#include "format/parts.h"

namespace packmul::detail::reference {

struct Weight {
  float value;
  double size;  ///< |scale * entry| + |offset|, which rounding errors are proportional to.
};

inline std::vector<Weight> dequantize(const Parts& parts) {
  const Grouping grouping(parts.spec);
  const Scalings scalings(parts);
  const bool has_offset = parts.spec.format->has_offset();
  std::vector<Weight> weights(parts.codes.size());
  for (int64_t i = 0; i < std::ssize(weights); ++i) {
    const int64_t held = held_index(parts, i);
    const Scaling scaling = scalings[grouping.group_of(held)];
    const float entry = parts.table[parts.codes.data<uint8_t>()[held]];
    weights[i] = {decode(entry, scaling, has_offset),
                  std::abs(double{entry} * scaling.scale) + std::abs(scaling.offset)};
  }
  return weights;
}

struct Sum {
  double value = 0;
  double size = 0;  ///< The sum of |x| times each weight's size.
};

/// The dot product of `x` with a slice of the weights.
inline Sum dot(const float* x, const std::vector<Weight>& weights, Slice slice) {
  Sum sum;
  for (int64_t i = 0; i < slice.count; ++i) {
    const Weight& weight = weights[slice.first + i * slice.stride];
    sum.value += double{x[i]} * weight.value;
    sum.size += std::abs(x[i]) * weight.size;
  }
  return sum;
}

}  // namespace packmul::detail::reference
