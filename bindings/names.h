// Choices that Python makes by name.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <tuple>

#include "base/check.h"
#include "packmul/ops.h"
#include "packmul/quantize.h"

namespace packmul::bindings {

template <class Enum, size_t N>
Enum named(std::string_view op, std::string_view what, std::string_view name,
           const std::array<std::string_view, N>& names) {
  return static_cast<Enum>(name == names[0] ? 0 : detail::choose(op, what, name, names));
}

inline constexpr std::array<std::string_view, 2> kPrecisions{"exact", "fast"};

inline Precision precision_named(std::string_view op, std::string_view name) {
  return name == kPrecisions[1] ? Precision::kFast
                                : named<Precision>(op, "precision", name, kPrecisions);
}

inline Product product_named(std::string_view name) {
  return named<Product, 2>("plan", "op", name, {"linear", "matmul"});
}

inline Role role_named(std::string_view name) {
  return named<Role, 2>("fake_quantize", "role", name, {"weight", "activation"});
}

inline auto fields_of(const Plan& plan) {
  return std::tuple(plan.isa, plan.kernel, kPrecisions.at(static_cast<size_t>(plan.precision)),
                    plan.note);
}

}  // namespace packmul::bindings
