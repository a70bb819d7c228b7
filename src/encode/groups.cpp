#include "encode/groups.h"

namespace packmul::detail {

Group measure(std::span<const float> values) {
  // Compilers won't reorder a float reduction by themselves.
  using FourFloats = float __attribute__((vector_size(16)));
  const auto fold = [](auto value, auto& low, auto& high, auto& poison) {
    low = value < low ? value : low;
    high = value > high ? value : high;
    poison += value * 0;
  };
  FourFloats lows = FourFloats{} + kInfinity;
  FourFloats highs = -lows;
  FourFloats poisons{};
  // Two sets, so that a long group is not one chain of dependent steps.
  FourFloats other_lows = lows;
  FourFloats other_highs = highs;
  FourFloats other_poisons{};
  const auto vectors = std::ssize(values) / 8 * 2;
  for (int64_t i = 0; i < vectors; i += 2) {
    fold(load<FourFloats>(values.data(), i), lows, highs, poisons);
    fold(load<FourFloats>(values.data(), i + 1), other_lows, other_highs, other_poisons);
  }
  lows = other_lows < lows ? other_lows : lows;
  highs = other_highs > highs ? other_highs : highs;
  poisons += other_poisons;

  const auto least = [](FourFloats v) {
    return std::min(std::min(v[0], v[1]), std::min(v[2], v[3]));
  };
  float low = least(lows);
  float high = -least(-highs);
  float poison = (poisons[0] + poisons[1]) + (poisons[2] + poisons[3]);
  for (const float value : values.subspan(vectors * 4)) fold(value, low, high, poison);
  // Zeros compare equal, so which of them won would depend on the order.
  if (low == 0 &&
      std::any_of(values.begin(), values.end(), [](float v) { return std::signbit(v); }))
    low = -0.0F;
  return {values, low, high, std::max(std::abs(low), std::abs(high)) + poison};
}

Scaling narrow(std::string_view op, const Spec& spec, const Work& work, Scaling scaling) {
  const Scaling stored = as_stored(spec, scaling);
  if (std::isinf(stored.scale) || std::isinf(stored.offset)) {
    fail(op, "the scale or offset of the group at index ", unravel(work.slice.first, spec.shape),
         ", whose values run from ", work.group.low, " to ", work.group.high, ", overflows ",
         spec.scales.type == ScaleType::kE8M0 ? "E8M0" : name_of(spec.scale_dtype()));
  }
  return stored;
}

}  // namespace packmul::detail
