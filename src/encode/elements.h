// Rounding scaled values to a format's elements.
#pragma once

#include <cstdint>

#include "encode/method.h"

// Rounding takes selects and packs that baseline x86 lacks, so the loader picks an AVX2 copy
// where it can. That copy has no fused multiply-add, and gives the same bits.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && \
    !defined(__SANITIZE_THREAD__)
#define PACKMUL_ALSO_FOR_AVX2 [[gnu::target_clones("avx2", "default")]]
#else
#define PACKMUL_ALSO_FOR_AVX2
#endif

namespace packmul::detail {

/// Any lower, and the reciprocal of NVFP4's smallest scale would overflow.
inline constexpr float kLowestTensorScale = power_of_two(-118);

/// NVFP4's constants for a tensor whose largest finite magnitude is `peak`.
inline Constants constants_for_peak(float peak) {
  if (peak == 0) return {};
  const float range = std::max(peak, kLowestTensorScale * kNvfp4Range);
  return {.tensor_scale = range / kNvfp4Range, .tensor_range = range};
}

/// The lowest and highest integers that codes may stand for.
struct IntegerRange {
  float low;
  float high;
};

inline IntegerRange full_range(const Format& format) {
  const auto count = static_cast<float>(1 << format.bits);
  return format.element == Element::kSigned ? IntegerRange{-count / 2, count / 2 - 1}
                                            : IntegerRange{0, count - 1};
}

inline IntegerRange symmetric_range(const Format& format) {
  const float high = full_range(format).high;
  return {-high, high};
}

/// MaxText's rule of December 2024: amax lands half a step beyond the last code.
inline float aqt_scale(const Format& format, float amax) {
  const float per_step = 1 / (format.largest + 0.5F);
  // Its back ends flush subnormals, so a group too small for a normal scale counts as zero.
  const float wanted = amax * per_step;
  return wanted >= std::numeric_limits<float>::min() ? wanted : per_step;
}

inline Minifloat minifloat_of(const Format& format) {
  return {format.exponent_bits, format.bits - 1 - format.exponent_bits};
}

/// The code of `rint(scaled(value))`, clamped, for each value.
template <class Scaled>
PACKMUL_ALSO_FOR_AVX2 void round_to_integers(const Format& format, IntegerRange range,
                                             const Group& group, Scaled scaled,
                                             uint8_t* __restrict codes) {
  const int mask = (1 << format.bits) - 1;
  const std::span<const float> values = group.values;
  for (size_t i = 0; i < values.size(); ++i) {
    codes[i] = static_cast<uint8_t>(round_within(scaled(values[i]), range.low, range.high) & mask);
  }
}

/// The code of the table entry nearest to `scaled(value)`, for each value, ties to even.
/// The table is a minifloat's or a signed integer's, whose lowest entry is then left unused.
template <class Scaled>
PACKMUL_ALSO_FOR_AVX2 void round_to_elements(const Format& format, const Group& group,
                                             Scaled scaled, uint8_t* __restrict codes) {
  if (format.element == Element::kSigned) {
    const float steps = 1 / format.table[1];
    round_to_integers(
        format, symmetric_range(format), group, [=](float w) { return scaled(w) * steps; }, codes);
    return;
  }
  const Minifloat type = minifloat_of(format);
  const float largest = format.largest;
  const std::span<const float> values = group.values;
  for (size_t i = 0; i < values.size(); ++i) {
    codes[i] = static_cast<uint8_t>(type.encode(scaled(values[i]), largest));
  }
}

}  // namespace packmul::detail
