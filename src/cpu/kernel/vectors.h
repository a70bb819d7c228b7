// The vocabulary of the kernels: the compiler's vector types, plus a thin layer, `Isa`, for the
// few operations that have no portable spelling. isa/portable.cpp defines each of those.
//
// Everything in kernel/ is compiled once for each instruction set, so every function must be a
// template over `Isa` or over a type that depends on it.
#pragma once

#include "cpu/isa/target.h"

namespace packmul::detail::cpu {

template <int Bytes>
struct Vectors {
  // NOLINTBEGIN(modernize-use-using): GCC ignores a dependent vector_size on an alias.
  typedef float F32 __attribute__((vector_size(Bytes)));
  typedef int32_t I32 __attribute__((vector_size(Bytes)));
  typedef uint32_t U32 __attribute__((vector_size(Bytes)));
  typedef int16_t I16 __attribute__((vector_size(Bytes)));
  typedef uint16_t U16 __attribute__((vector_size(Bytes)));
  typedef uint8_t U8 __attribute__((vector_size(Bytes)));
  // NOLINTEND(modernize-use-using)

  static constexpr int kBytes = Bytes;
  static constexpr int kWidth = Bytes / 4;
  /// A line is this many vectors.
  static constexpr int kParts = kLineBytes / Bytes;
};

template <int First, class Body, int... I>
PACKMUL_INLINE void unroll_over(const Body& body, std::integer_sequence<int, I...>) {
  (body(Constant<First + I>{}), ...);
}

/// Calls `body(Constant<i>{})` for each i from `First` up to `End`. Each call is a
/// function for the compiler to build, so use PACKMUL_UNROLLED unless i must be a constant.
template <int End, int First = 0, class Body>
PACKMUL_INLINE void unroll(const Body& body) {
  unroll_over<First>(body, std::make_integer_sequence<int, End - First>{});
}

/// Vector number `part` from an address of any alignment.
template <class V>
PACKMUL_INLINE V load_vector(const void* address, int64_t part = 0) {
  V vector;
  __builtin_memcpy(&vector, static_cast<const std::byte*>(address) + part * sizeof(V), sizeof(V));
  return vector;
}

template <class V>
PACKMUL_INLINE void store_vector(void* address, int64_t part, V vector) {
  __builtin_memcpy(static_cast<std::byte*>(address) + part * sizeof(V), &vector, sizeof(V));
}

template <class Isa>
PACKMUL_INLINE typename Isa::F32 splat(float value) {
  return value - typename Isa::F32{};  // unlike adding zero, this changes no value, so it is free
}

template <class Isa, class V>
PACKMUL_INLINE V greater_of(V a, V b) {
  return a > b ? a : b;
}

/// Calls `tile(Constant<rows>{}, first)` until all rows are covered. A tile has `Most` rows, or up
/// to `Any`. The last two share their rows evenly, since a very short one is slow for its size.
template <int Most, int Any, class Tile>
PACKMUL_INLINE void for_each_row_tile(int64_t rows, const Tile& tile) {
  int64_t first = 0;
  for (; rows - first == Most || rows - first > Most + Any / 2; first += Most) {
    tile(Constant<Most>{}, first);
  }
  while (first < rows) {
    const int64_t left = rows - first;
    const int64_t count = left <= Any ? left : std::min<int64_t>((left + 1) / 2, Any);
    unroll<Any + 1, 1>([&](auto size) PACKMUL_INLINE_LAMBDA {
      if (count == size) tile(size, first);
    });
    first += count;
  }
}

/// The running sums of some rows, to be held in registers.
template <class Isa, int Count>
struct Sums {
  using F32 = typename Isa::F32;

  PACKMUL_INLINE explicit Sums(const FloatLine* lines) {
    PACKMUL_UNROLLED for (int i = 0; i < Count * Isa::kParts; ++i) {
      at[i / Isa::kParts][i % Isa::kParts] = load_vector<F32>(lines, i);
    }
  }

  PACKMUL_INLINE void store(FloatLine* lines) const {
    PACKMUL_UNROLLED for (int i = 0; i < Count * Isa::kParts; ++i) {
      store_vector(lines, i, at[i / Isa::kParts][i % Isa::kParts]);
    }
  }

  F32 at[Count][Isa::kParts];
};

}  // namespace packmul::detail::cpu
