// Two 16-bit floats of `kDType` in a word, and codes turned into them.
#pragma once

#include "gpu/kernel/weights.h"

constexpr uint32_t kOnes = kDType == kFloat16 ? 0x3C003C00U : 0x3F803F80U;
constexpr uint32_t kMinusZeros = 0x80008000U;
/// The power of two whose last place is 1. A code that fits its fraction needs no conversion.
constexpr uint32_t kPower = kDType == kFloat16 ? 0x6400 : 0x4300;
constexpr int kFractionBits = kDType == kFloat16 ? 10 : 7;
constexpr bool kCodesFitFraction = kIsInteger && kBits <= kFractionBits;

INLINE uint32_t twice(uint32_t number) { return number * 0x10001U; }

INLINE uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  if constexpr (kDType == kFloat16) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
}

/// What `integer_pair` takes to count codes from `zero`.
INLINE uint32_t origin_at(uint32_t zero) { return twice(0x8000 + kPower + zero); }

/// Codes `2 * pair` and `2 * pair + 1` of a quad, less an origin, if `kCodesFitFraction`.
INLINE uint32_t integer_pair(uint32_t quad, int pair, uint32_t origin) {
  return multiply_add_pairs(__byte_perm(kPower, quad, pair == 0 ? 0x1514 : 0x1716), kOnes, origin);
}

/// The same two elements, for any format.
INLINE uint32_t element_pair(Weight weight, uint32_t quad, int pair) {
  if constexpr (kCodesFitFraction) return integer_pair(quad, pair, origin_at(kZero));
  return narrow_pair(kDType, element_of(weight, quad, 2 * pair),
                     element_of(weight, quad, 2 * pair + 1));
}
