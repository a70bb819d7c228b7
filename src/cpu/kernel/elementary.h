// Walking an array of any length in vectors, reducing a vector, and the elementary functions.
#pragma once

#include "cpu/kernel/vectors.h"

namespace packmul::detail::cpu {

/// One vector's worth of some arrays. The last may be short.
template <class Isa, bool Whole>
struct Stretch {
  using F32 = typename Isa::F32;

  /// Lanes past the end get `filler`.
  PACKMUL_INLINE F32 load(const float* array, float filler = 0) const {
    if constexpr (Whole) return load_vector<F32>(array + first);
    return load_strided(array, 1, filler);
  }

  PACKMUL_INLINE F32 load_strided(const float* array, int stride, float filler = 0) const {
    float lanes[Isa::kWidth];
    for (int i = 0; i < Isa::kWidth; ++i) {
      lanes[i] = Whole || i < count ? array[(first + i) * stride] : filler;
    }
    return load_vector<F32>(lanes);
  }

  PACKMUL_INLINE void store(float* array, F32 vector) const {
    __builtin_memcpy(array + first, &vector, (Whole ? Isa::kWidth : count) * sizeof(float));
  }

  int64_t first;
  int64_t count;
};

template <class Isa, class Body>
PACKMUL_INLINE void for_each_stretch(int64_t count, const Body& body) {
  int64_t first = 0;
  for (; first + Isa::kWidth <= count; first += Isa::kWidth) {
    body(Stretch<Isa, true>{first, Isa::kWidth});
  }
  if (first < count) body(Stretch<Isa, false>{first, count - first});
}

template <int Distance, class V, int... I>
PACKMUL_INLINE V swap_lanes(V vector, std::integer_sequence<int, I...>) {
  return __builtin_shufflevector(vector, vector, (I ^ Distance)...);
}

/// Combines all lanes, always in the same order.
template <class Isa, int Distance = Isa::kWidth / 2, class V, class Combine>
PACKMUL_INLINE auto reduce(V vector, const Combine& combine) {
  if constexpr (Distance == 0) {
    return +vector[0];
  } else {
    const V other = swap_lanes<Distance>(vector, std::make_integer_sequence<int, Isa::kWidth>{});
    return reduce<Isa, Distance / 2>(combine(vector, other), combine);
  }
}

template <class Isa, class V>
PACKMUL_INLINE auto sum_of_lanes(V vector) {
  return reduce<Isa>(vector, [&](V a, V b) PACKMUL_INLINE_LAMBDA { return a + b; });
}

/// These two keep a NaN in `x`.
template <class V>
PACKMUL_INLINE V at_least(V x, V bound) {
  return bound > x ? bound : x;
}
template <class V>
PACKMUL_INLINE V at_most(V x, V bound) {
  return bound < x ? bound : x;
}

template <class Isa, class V>
PACKMUL_INLINE auto greatest_of_lanes(V vector) {
  return reduce<Isa>(vector, [&](V a, V b) PACKMUL_INLINE_LAMBDA { return at_least(a, b); });
}

/// Coefficients go from the highest power down.
template <class Isa, size_t N>
PACKMUL_INLINE typename Isa::F32 polynomial(typename Isa::F32 x, const float (&coefficients)[N]) {
  auto value = splat<Isa>(coefficients[0]);
  PACKMUL_UNROLLED for (size_t i = 1; i < N; ++i) {
    value = Isa::fma(value, x, splat<Isa>(coefficients[i]));
  }
  return value;
}

/// Exponents beyond this give 0 or stop growing, which keeps slow subnormals out of what follows.
inline constexpr float kLargestExponent = 64;

/// e^x within 3e-7 of its value, for x up to `kLargestExponent`. NaN stays NaN.
template <class Isa>
PACKMUL_INLINE typename Isa::F32 exponential(typename Isa::F32 x) {
  using F32 = typename Isa::F32;
  // Adding this rounds to a whole number, and leaves the biased exponent in the low bits.
  constexpr float kShift = 12582912.0F + 127;
  // ln 2 in two parts, the first so short that multiplying by it is exact.
  constexpr float kLn2High = 0.693359375F;  // NOLINT(modernize-use-std-numbers)
  constexpr float kLn2Low = -2.12194440e-4F;
  const F32 shifted = Isa::fma(x, splat<Isa>(std::numbers::log2e_v<float>), splat<Isa>(kShift));
  const F32 twos = shifted - kShift;
  const F32 rest = Isa::fma(twos, splat<Isa>(-kLn2Low), Isa::fma(twos, splat<Isa>(-kLn2High), x));
  const F32 value =
      polynomial<Isa>(rest, {1 / 720.0F, 1 / 120.0F, 1 / 24.0F, 1 / 6.0F, 1 / 2.0F, 1.0F, 1.0F});
  return x < -kLargestExponent ? F32{} : value * F32(typename Isa::U32(shifted) << 23);
}

/// `numerator * sigmoid(x)`.
template <class Isa>
PACKMUL_INLINE typename Isa::F32 times_sigmoid(typename Isa::F32 numerator, typename Isa::F32 x) {
  return numerator / (1 + exponential<Isa>(at_most(-x, splat<Isa>(kLargestExponent))));
}

/// The normal distribution's integral, by Abramowitz and Stegun's 7.1.26: within 1e-7.
template <class Isa>
PACKMUL_INLINE typename Isa::F32 normal_integral(typename Isa::F32 x) {
  using F32 = typename Isa::F32;
  const F32 z = at_least(x, -x) * 0.70710678F;
  const F32 t = 1 / Isa::fma(z, splat<Isa>(0.3275911F), splat<Isa>(1));
  const F32 series =
      polynomial<Isa>(t, {1.061405429F, -1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F});
  const F32 tail = 0.5F * t * series * exponential<Isa>(-z * z);
  return x < 0 ? tail : 1 - tail;
}

}  // namespace packmul::detail::cpu
