// Methods for the MX formats and NVFP4.
#include <algorithm>
#include <cmath>

#include "encode/elements.h"

namespace packmul::detail {
namespace {

constexpr int kLowestExponent = -127;
constexpr int kHighestExponent = 127;

int ceil_exponent(float value) {
  return exponent_of(value) + ((bits_of(value) & kFractionMask) != 0 ? 1 : 0);
}

// By way of a double, it is the same in every library.
float logarithm_of(float value) { return static_cast<float>(std::log2(double{value})); }

int scale_exponent(const Format& format, ScaleRule rule, float amax) {
  const int largest = exponent_of(format.largest);
  switch (rule) {
    case ScaleRule::kCeil: return ceil_exponent(amax) - largest;
    case ScaleRule::kEven: {
      // As floor, after rounding amax to the element's precision, ties upward.
      const int fraction_bits = format.bits - 1 - std::max(format.exponent_bits, 1);
      return exponent_of(from_bits(bits_of(amax) + (1U << (22 - fraction_bits)))) - largest;
    }
    case ScaleRule::kRceil: {
      const float needed = amax * (1 / format.largest);
      return needed <= power_of_two(kLowestExponent) ? kLowestExponent : ceil_exponent(needed);
    }
    default: return exponent_of(amax) - largest;
  }
}

// MLX takes the first code at the least distance, measured in `dtype`. So ties go toward zero,
// and there is no negative zero. Clamping first keeps a huge value from losing its distances.
uint8_t nearest_e2m1_as_mlx(const Format& format, DType dtype, float value) {
  const float magnitude = std::min(std::abs(value), format.largest);
  int best = 0;
  float least = magnitude;
  for (int code = 1; code < 8; ++code) {
    const float distance = round_to(dtype, std::abs(magnitude - format.table[code]));
    if (distance < least) {
      least = distance;
      best = code;
    }
  }
  return static_cast<uint8_t>(value < 0 && best > 0 ? best + 8 : best);
}

template <class Scaled>
void round_as_mlx(const Format& format, DType dtype, const Group& group, Scaled scaled,
                  uint8_t* codes) {
  if (format.bits != 4 || format.element != Element::kMinifloat) {
    round_to_elements(format, group, scaled, codes);
    return;
  }
  for (const float w : group.values) *codes++ = nearest_e2m1_as_mlx(format, dtype, scaled(w));
}

}  // namespace

Scaling encode_mx_ocp(const Encoding& encoding, const Group& group, uint8_t* codes) {
  const int exponent =
      std::clamp(scale_exponent(encoding.format(), encoding.scale_rule, group.amax),
                 kLowestExponent, kHighestExponent);
  const float inverse = power_of_two(-exponent);
  round_to_elements(encoding.format(), group, [=](float w) { return w * inverse; }, codes);
  return {power_of_two(exponent)};
}

// MLX rounds every step to the input's type, the logarithm too. It does not clamp the exponent,
// which turns tiny groups into huge ones; this does.
Scaling encode_mx_mlx(const Encoding& encoding, const Group& group, uint8_t* codes) {
  const Format& format = encoding.format();
  const float needed = encoding.narrow(group.amax / format.largest);
  const float logarithm = needed > 0 ? encoding.narrow(logarithm_of(needed)) : 0;
  const int exponent = round_within(logarithm, kLowestExponent, kHighestExponent);
  const float inverse = power_of_two(-exponent);
  round_as_mlx(
      format, encoding.spec.dtype, group, [&](float w) { return encoding.narrow(w * inverse); },
      codes);
  return {power_of_two(exponent)};
}

Scaling encode_nvfp4_torchao(const Encoding& encoding, const Group& group, uint8_t* codes) {
  const float tensor_scale = encoding.constants.tensor_scale;
  const float needed = group.amax / encoding.format().largest / tensor_scale;
  const float scale = from_e4m3(to_e4m3(std::max(needed, kFloat8.smallest_normal())));
  const float inverse = 1 / tensor_scale / scale;
  round_to_elements(encoding.format(), group, [=](float w) { return w * inverse; }, codes);
  return {scale};
}

Scaling encode_nvfp4_mlx(const Encoding& encoding, const Group& group, uint8_t* codes) {
  const Format& format = encoding.format();
  const float gain = kNvfp4Range / encoding.constants.tensor_range;
  const float scale = from_e4m3(to_e4m3(encoding.narrow(group.amax / format.largest) * gain));
  if (scale == 0) {
    std::fill_n(codes, group.values.size(), 0);
    return {0};
  }
  // A tensor scale is float32, and makes the rest of MLX's arithmetic so.
  const DType dtype = gain == 1 ? encoding.spec.dtype : DType::kFloat32;
  round_as_mlx(
      format, dtype, group, [&](float w) { return encoding.narrow(w / scale) * gain; }, codes);
  return {scale};
}

}  // namespace packmul::detail
