// The words that a format is declared in. GPU kernels are compiled with this file too.
#pragma once

#include <cstdint>

namespace packmul {

/// How a code becomes an entry of the table.
enum class Element : uint8_t {
  kUnsigned,   ///< The code itself.
  kSigned,     ///< Two's complement, times `table[1]`.
  kMinifloat,  ///< Sign, `exponent_bits` of exponent, fraction.
  kListed,     ///< No rule: only the table says.
};

/// How a scale is stored.
enum class ScaleType : uint8_t {
  kFloat32,
  kFloat16,
  kBFloat16,
  kE8M0,        ///< A power of two, or NaN.
  kE4M3,        ///< An 8-bit float, or NaN.
  kDynamic8,    ///< An entry of that format's table: bitsandbytes' double quantization.
  kUnsigned,    ///< An integer of `bits`.
  kSigned,      ///< The same in two's complement.
  kLikeTensor,  ///< Whichever float type the tensor came in. Only a format says this.
};

/// What is added to each of a group's scaled entries.
enum class Offset : uint8_t {
  kNone,
  kFloat,      ///< A number of the scale's type.
  kCoded,      ///< Minus an unsigned integer times the super-group's own multiplier for offsets.
  kZeroPoint,  ///< Minus an unsigned integer times the scale.
};

}  // namespace packmul
