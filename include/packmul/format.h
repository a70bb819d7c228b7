// A format says what stored bits mean. Every one of them is
//
//     value = scale[group] * table[code] + offset[group]
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace packmul {

/// Formats of one family differ only in their elements, so they share scales and methods.
enum class Family : uint8_t {
  kAffine,    ///< A scale and an offset in the input's float type.
  kInteger,   ///< A float32 scale.
  kCodebook,  ///< A float32 scale, or an 8-bit one under double quantization.
  kMx,        ///< An E8M0 scale: a power of two, or NaN.
  kNvfp4,     ///< An E4M3 scale, times one float32 for the tensor.
  kFp8,       ///< A float32 scale.
};

/// How a code becomes an entry of the table.
enum class Element : uint8_t {
  kUnsigned,   ///< The code itself.
  kSigned,     ///< Two's complement, times `table[1]`.
  kMinifloat,  ///< Sign, `exponent_bits` of exponent, fraction.
  kListed,     ///< No rule: only the table says.
};

/// As a group size: one group for the whole axis.
inline constexpr int64_t kWholeRow = -1;

struct Format {
  std::string name;
  Family family = Family::kAffine;
  Element element = Element::kUnsigned;
  int bits = 0;
  int exponent_bits = 0;
  int64_t default_group_size = 0;
  float largest = 0;               ///< The greatest finite entry of the table.
  std::array<float, 256> table{};  ///< The first 2^bits entries count.

  bool has_offset() const { return family == Family::kAffine; }
  bool has_nan_scale() const { return family == Family::kMx || family == Family::kNvfp4; }
};

std::span<const Format> formats();

/// Looks a format up by name, in any case. The error for an unknown name suggests a near one.
const Format& find_format(std::string_view name);

}  // namespace packmul
