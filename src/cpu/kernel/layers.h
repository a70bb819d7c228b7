// Norms, rotations, activations and the parts of a softmax. layer_kernels.h says what each does.
#pragma once

#include "cpu/kernel/elementary.h"

namespace packmul::detail::cpu {

template <class Isa>
void add(const float* from, float factor, int64_t count, float* to) {
  for_each_stretch<Isa>(count, [&](auto at) PACKMUL_INLINE_LAMBDA {
    at.store(to, Isa::fma(at.load(from), splat<Isa>(factor), at.load(to)));
  });
}

template <class Isa>
void normalize(const float* x, const NormWeights& weights, float* out) {
  using F32 = typename Isa::F32;
  const NormWeights norm = weights;  // a copy, which the stores below can't alias
  float mean = 0;
  if (norm.centered) {
    F32 sum{};
    for_each_stretch<Isa>(norm.count, [&](auto at) PACKMUL_INLINE_LAMBDA { sum += at.load(x); });
    mean = sum_of_lanes<Isa>(sum) / static_cast<float>(norm.count);
  }
  F32 squares{};
  for_each_stretch<Isa>(norm.count, [&](auto at) PACKMUL_INLINE_LAMBDA {
    const F32 deviation = at.load(x, mean) - mean;
    squares = Isa::fma(deviation, deviation, squares);
  });
  const float variance = sum_of_lanes<Isa>(squares) / static_cast<float>(norm.count);
  const float inverse = 1 / std::sqrt(variance + norm.epsilon);
  for_each_stretch<Isa>(norm.count, [&](auto at) PACKMUL_INLINE_LAMBDA {
    const F32 scaled = (at.load(x) - mean) * inverse * at.load(norm.gains);
    at.store(out, norm.biases != nullptr ? scaled + at.load(norm.biases) : scaled);
  });
}

template <class Isa>
void rotate(const float* cosines, const float* sines, int64_t pairs, float* x) {
  for_each_stretch<Isa>(pairs, [&](auto at) PACKMUL_INLINE_LAMBDA {
    const auto first = at.load(x);
    const auto second = at.load(x + pairs);
    const auto cosine = at.load(cosines);
    const auto sine = at.load(sines);
    at.store(x, Isa::fma(first, cosine, -(second * sine)));
    at.store(x + pairs, Isa::fma(second, cosine, first * sine));
  });
}

template <class Isa>
PACKMUL_INLINE typename Isa::F32 curve_of(const Gate& gate, typename Isa::F32 x) {
  constexpr float kTwiceRootOfTwoOverPi = 1.59576912F;
  switch (gate.curve) {
    case Curve::kSilu: return times_sigmoid<Isa>(x, x * gate.sharpness);
    case Curve::kGelu: return x * normal_integral<Isa>(x);
    case Curve::kGeluTanh:
      return times_sigmoid<Isa>(x, kTwiceRootOfTwoOverPi * x * (1 + 0.044715F * x * x));
    default: return at_least(x, typename Isa::F32{});
  }
}

template <class Isa>
void activate(const Gate& settings, const float* gates, const float* ups, int64_t count,
              float* out) {
  const Gate gate = settings;
  const auto limit = splat<Isa>(gate.limit);
  for_each_stretch<Isa>(count, [&](auto at) PACKMUL_INLINE_LAMBDA {
    const auto read = [&](const float* array) PACKMUL_INLINE_LAMBDA {
      return at_most(gate.stride == 1 ? at.load(array) : at.load_strided(array, 2), limit);
    };
    const auto curved = curve_of<Isa>(gate, read(gates));
    at.store(out,
             ups != nullptr ? curved * (at_least(read(ups), -limit) + gate.up_offset) : curved);
  });
}

template <class Isa>
void soft_cap(float cap, int64_t count, float* x) {
  const float gain = 2 / cap;
  for_each_stretch<Isa>(count, [&](auto at) PACKMUL_INLINE_LAMBDA {
    at.store(x, times_sigmoid<Isa>(splat<Isa>(2 * cap), at.load(x) * gain) - cap);
  });
}

template <class Isa>
float greatest(const float* x, int64_t count) {
  using I32 = typename Isa::I32;
  auto best = splat<Isa>(-kInfinity);
  I32 magnitudes{};  // as integers, NaN is the greatest
  for_each_stretch<Isa>(count, [&](auto at) PACKMUL_INLINE_LAMBDA {
    const auto values = at.load(x, -kInfinity);
    best = at_least(best, values);
    magnitudes = at_least(magnitudes, I32(values) & int32_t{kMagnitudeMask});
  });
  const bool nan = greatest_of_lanes<Isa>(magnitudes) > int32_t{kInfinityBits};
  return nan ? kNaN : greatest_of_lanes<Isa>(best);
}

template <class Isa>
float exponentiate(const float* x, float shift, float gain, int64_t count, float* out) {
  typename Isa::F32 sum{};
  for_each_stretch<Isa>(count, [&](auto at) PACKMUL_INLINE_LAMBDA {
    const auto weights = exponential<Isa>((at.load(x, -kInfinity) - shift) * gain);
    at.store(out, weights);
    sum += weights;
  });
  return sum_of_lanes<Isa>(sum);
}

}  // namespace packmul::detail::cpu
