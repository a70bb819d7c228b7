// Loops and choices whose index is a compile-time constant.
#pragma once

#include <type_traits>
#include <utility>

#define PACKMUL_INLINE [[gnu::always_inline]] inline
#define PACKMUL_INLINE_LAMBDA __attribute__((always_inline))
/// Before a short loop over arrays that are meant to live in registers.
#define PACKMUL_UNROLLED _Pragma("GCC unroll 32")

namespace packmul::detail {

template <int N>
using Constant = std::integral_constant<int, N>;

/// Calls `body(Constant<N>{})` for the N from First to Last that equals `value`.
template <int First, int Last, class Body>
void with_constant(int value, const Body& body) {
  if (value == First) {
    body(Constant<First>{});
  } else if constexpr (First < Last) {
    with_constant<First + 1, Last>(value, body);
  }
}

}  // namespace packmul::detail
