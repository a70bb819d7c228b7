// The float types narrower than float32. Conversions round to nearest, ties to even, and keep
// subnormals. They avoid branches, so that loops over them vectorize.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

#include "packmul/array.h"

namespace packmul::detail {

inline constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr uint32_t kMagnitudeMask = 0x7FFFFFFF;
inline constexpr uint32_t kInfinityBits = 0x7F800000;
inline constexpr uint32_t kFractionMask = 0x007FFFFF;

constexpr uint32_t bits_of(float value) { return std::bit_cast<uint32_t>(value); }
constexpr float from_bits(uint32_t bits) { return std::bit_cast<float>(bits); }

/// 2^exponent, from 2^-127 (a subnormal) to 2^127.
constexpr float power_of_two(int exponent) {
  return from_bits(exponent > -127 ? static_cast<uint32_t>(exponent + 127) << 23 : 1U << 22);
}

/// floor(log2 |value|), or -127 for zero and subnormals.
constexpr int exponent_of(float value) {
  return static_cast<int>(bits_of(value) >> 23 & 255) - 127;
}

/// `rint(value)` clamped to whole-number bounds below 2^22. NaN gives `low`.
inline int round_within(float value, float low, float high) {
  constexpr float kShift = 12582912.0F;  // 1.5 * 2^23: adding it leaves no fraction bits
  const float above = value > low ? value : low;
  return static_cast<int>(bits_of((above < high ? above : high) + kShift) - bits_of(kShift));
}

/// A binary float with the usual bias and subnormals. Special codes are its user's business.
struct Minifloat {
  int exponent_bits;
  int fraction_bits;

  constexpr int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  constexpr uint32_t sign_bit() const { return 1U << (exponent_bits + fraction_bits); }
  constexpr float smallest_normal() const { return power_of_two(1 - bias()); }

  constexpr float decode(uint32_t code) const {
    const uint32_t magnitude = code & (sign_bit() - 1);
    const float normal = from_bits((magnitude << (23 - fraction_bits)) + ((127U - bias()) << 23));
    const float value = magnitude >> fraction_bits != 0 ? normal : 2 * normal - smallest_normal();
    return from_bits(bits_of(value) | (code & sign_bit()) << (31 - exponent_bits - fraction_bits));
  }

  /// Magnitudes above `limit`, and NaN, get the code of `limit`. A zero keeps its sign.
  constexpr uint32_t encode(float value, float limit) const {
    const float unclamped = from_bits(bits_of(value) & kMagnitudeMask);
    const float magnitude = unclamped < limit ? unclamped : limit;
    const int dropped = 23 - fraction_bits;
    const uint32_t bits = bits_of(magnitude) - ((127U - bias()) << 23);
    const uint32_t normal = (bits + (1U << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
    const float shift = power_of_two(dropped + 1 - bias());  // its last place is one subnormal
    const uint32_t subnormal = bits_of(magnitude + shift) - bits_of(shift);
    return (magnitude < smallest_normal() ? subnormal : normal) |
           (bits_of(value) >> 31) << (exponent_bits + fraction_bits);
  }
};

inline constexpr Minifloat kHalf{5, 10};
inline constexpr Minifloat kFloat8{4, 3};  // E4M3
inline constexpr float kLargestE4M3 = 448;
inline constexpr uint8_t kE4M3NaN = 0x7F;

constexpr float from_f16(uint16_t code) {
  const uint32_t special = (code & 0x7C00) == 0x7C00 ? kInfinityBits : 0;
  return from_bits(bits_of(kHalf.decode(code)) | special);
}

constexpr uint16_t to_f16(float value) {
  const uint32_t nan = (bits_of(value) & kMagnitudeMask) > kInfinityBits ? 0x200 : 0;
  return static_cast<uint16_t>(kHalf.encode(value, 65536.0F) | nan);  // 2^16 has the code of Inf
}

constexpr float from_bf16(uint16_t code) { return from_bits(uint32_t{code} << 16); }

constexpr uint16_t to_bf16(float value) {
  const uint32_t bits = bits_of(value);
  const bool nan = (bits & kMagnitudeMask) > kInfinityBits;
  return static_cast<uint16_t>((nan ? bits | 0x400000 : bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

constexpr float from_e4m3(uint8_t code) {
  return (code & kE4M3NaN) == kE4M3NaN ? kNaN : kFloat8.decode(code);
}

inline uint8_t to_e4m3(float value) {
  return std::isnan(value) ? kE4M3NaN : static_cast<uint8_t>(kFloat8.encode(value, kLargestE4M3));
}

constexpr float from_e8m0(uint8_t code) { return code == 255 ? kNaN : power_of_two(code - 127); }

/// `value` must be NaN or a power of two that has a code.
constexpr uint8_t to_e8m0(float value) { return static_cast<uint8_t>(exponent_of(value) + 127); }

/// `value` rounded to one of the three float types.
inline float round_to(DType dtype, float value) {
  switch (dtype) {
    case DType::kFloat16: return from_f16(to_f16(value));
    case DType::kBFloat16: return from_bf16(to_bf16(value));
    default: return value;
  }
}

}  // namespace packmul::detail
