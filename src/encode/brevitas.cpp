#include "encode/brevitas.h"

#include <algorithm>
#include <cmath>

#include "encode/elements.h"

namespace packmul::detail {
namespace {

constexpr float kFloor = 1e-10F;

// value = (element - zero) * step, where an integer element is the integer itself.
struct Grid {
  float statistic;  // what the step is proportional to
  float step;
  float zero = 0;
};

// The logarithm is rounded to float32 first, so a value just below a power of two counts as it.
float to_power_of_two(float value, ScaleRule rule) {
  const auto logarithm = static_cast<float>(std::log2(double{value}));
  const float exponent = rule == ScaleRule::kCeil    ? std::ceil(logarithm)
                         : rule == ScaleRule::kRound ? std::rint(logarithm)
                                                     : std::floor(logarithm);
  return std::max(std::exp2(exponent), kFloor);
}

// The formats int2 to int8, whose scale is any float.
bool is_symmetric(const Format& format) { return format.scales.type == ScaleType::kFloat32; }

Grid choose_grid(const Encoding& encoding, const Group& group) {
  const Format& format = encoding.format();
  const float low = std::min(group.low, 0.0F);
  // A short group is padded with zeros, and those count.
  const bool padded = group.size() < encoding.spec.group_size;
  const float high = padded ? std::max(group.high, 0.0F) : group.high;
  const float statistic = std::max(format.has_offset() ? high - low : group.amax, kFloor);
  if (is_symmetric(format)) return {statistic, statistic / format.largest};

  const float power = to_power_of_two(statistic, encoding.scale_rule);
  if (format.element == Element::kMinifloat) {
    return {statistic, power / power_of_two(exponent_of(format.largest))};
  }
  // This is half the step of OCP's integers, so everything above `power` is clipped.
  const IntegerRange range = full_range(format);
  const float step = power / (range.high + 1);
  if (!format.has_offset()) return {statistic, step};
  return {statistic, step, static_cast<float>(round_within(-low / step, 0, range.high))};
}

IntegerRange range_of(const Format& format) {
  return is_symmetric(format) ? symmetric_range(format) : full_range(format);
}

// The table entry that one step stands for.
float entry_per_step(const Format& format) {
  return format.element == Element::kMinifloat ? 1 : format.table[1];
}

Scaling round_onto(const Grid& grid, const Format& format, const Group& group, uint8_t* codes) {
  if (format.element == Element::kMinifloat) {
    round_to_elements(format, group, [=](float w) { return w / grid.step; }, codes);
  } else {
    round_to_integers(
        format, range_of(format), group, [=](float w) { return w / grid.step + grid.zero; }, codes);
  }
  return {grid.step / entry_per_step(format), -grid.zero * grid.step};
}

// How the rounded element moves with u, the value in steps, when rounding itself is ignored.
float slope(const Format& format, Role role, float u, float zero, float element) {
  if (format.element != Element::kMinifloat) {
    const IntegerRange range = range_of(format);
    const float rounded = std::rint(u + zero);
    return role == Role::kActivation && (rounded < range.low || rounded > range.high) ? 0 : 1;
  }
  const Minifloat type = minifloat_of(format);
  if (std::abs(u) < type.smallest_normal()) return 1;
  const float spacing = power_of_two(exponent_of(u) - type.fraction_bits);
  return std::rint(std::abs(u) / spacing) * spacing > format.largest ? 0 : element / u;
}

}  // namespace

Scaling simulate_brevitas(const Encoding& encoding, const Group& group, uint8_t* codes) {
  const Grid grid = choose_grid(encoding, group);
  const Scaling scaling = round_onto(grid, encoding.format(), group, codes);
  // Brevitas's own values are then 0 * Inf.
  return std::isinf(grid.step) ? Scaling{kNaN} : scaling;
}

Scaling encode_brevitas(const Encoding& encoding, const Group& group, uint8_t* codes) {
  const Format& format = encoding.format();
  Grid grid = choose_grid(encoding, group);
  if (format.scales.type == ScaleType::kE8M0 && (bits_of(grid.step) & kFractionMask) != 0) {
    grid.step = power_of_two(exponent_of(grid.step) + 1);
  }
  return round_onto(grid, format, group, codes);
}

// Every rounding passes gradients straight through, those inside the scale too. So besides its
// own share, the element that sets the scale gets the gradient of the scale.
void brevitas_backward(const Encoding& encoding, const Group& group, Role role, uint8_t* codes,
                       float* gradient) {
  const Format& format = encoding.format();
  const std::span<const float> values = group.values;
  const Grid grid = choose_grid(encoding, group);
  round_onto(grid, format, group, codes);

  double by_step = 0;
  double by_zero = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    const float u = values[i] / grid.step;
    const float element = format.table[codes[i]] / entry_per_step(format) - grid.zero;
    const float d = slope(format, role, u, grid.zero, element);
    by_step += double{gradient[i]} * (element - u * d);
    by_zero += double{gradient[i]} * (d - 1);
    gradient[i] *= d;
  }

  const auto first = [&](const auto& matches) {
    return std::find_if(values.begin(), values.end(), matches) - values.begin();
  };
  const bool shifted = format.has_offset() && group.low < 0;
  if (shifted) by_step += by_zero * group.low / grid.step;  // the zero point is -low / step
  const auto by_statistic = static_cast<float>(by_step * grid.step / grid.statistic);
  if (format.has_offset()) {
    if (group.high >= 0 || group.size() == encoding.spec.group_size) {
      gradient[first([&](float w) { return w == group.high; })] += by_statistic;
    }
    if (shifted) {
      gradient[first([&](float w) { return w == group.low; })] -=
          by_statistic + static_cast<float>(by_zero);
    }
  } else if (group.amax > 0) {
    const auto peak = first([&](float w) { return std::abs(w) == group.amax; });
    gradient[peak] += values[peak] < 0 ? -by_statistic : by_statistic;
  }
}

}  // namespace packmul::detail
