// Finding and measuring the groups of a plain array.
#pragma once

#include "cuda/kernel/encoding.h"
#include "encode/elements.h"

INLINE Encoding make_encoding(const EncodeArguments& given, const Codebook& codebook,
                              const uint8_t* peak) {
  const Constants constants = given.uses_peak != 0
                                  ? constants_for_peak(get<float>(peak, 0))
                                  : Constants{from_bits(uint32_t(given.tensor_scale)),
                                              from_bits(uint32_t(given.tensor_range))};
  return {{DType(given.in.dtype), given.group_size},
          ScaleRule(given.scale_rule),
          given.grid_rounding != 0,
          constants,
          &codebook,
          {}};
}

/// All of a group's elements, however many.
INLINE Stretch elements_of(const EncodeArguments& given, int64_t group) {
  const int64_t line = group / given.inner;
  const int64_t start = line % given.per_line * given.group_size;
  return {(line / given.per_line * given.length + start) * given.inner + group % given.inner,
          least(given.group_size, given.length - start), given.inner};
}

INLINE Stretch after(Stretch stretch, int64_t skipped) {
  return {stretch.first + skipped * stretch.stride, stretch.count - skipped, stretch.stride};
}

/// The lowest and highest of some values, as integers in the same order, with -0 below +0.
/// NaN is beyond Inf at either end.
struct Extremes {
  int32_t low = 0x7FFFFFFF;
  int32_t high = -0x7FFFFFFF - 1;

  static int32_t flip(int32_t bits) { return bits < 0 ? bits ^ 0x7FFFFFFF : bits; }

  void take(Extremes other) {
    low = std::min(low, other.low);
    high = std::max(high, other.high);
  }

  void take(float value) { take({flip(int32_t(bits_of(value))), flip(int32_t(bits_of(value)))}); }

  /// If any value was NaN or Inf, `amax` is NaN.
  Group group(std::span<const float> values, int64_t size) const {
    const float lowest = from_bits(uint32_t(flip(low)));
    const float highest = from_bits(uint32_t(flip(high)));
    const bool finite = std::isfinite(lowest) && std::isfinite(highest);
    return {values, lowest, highest, finite ? std::max(std::abs(lowest), std::abs(highest)) : kNaN,
            size};
  }
};
