// A plane of codes as a type, for code that is unrolled over planes.
#pragma once

#include <cstdint>

#include "tensor/planes.h"

namespace packmul::detail {

template <int Bits, int Width>
struct Plane {
  static constexpr bool kPresent = (Bits & Width) != 0;
  static constexpr int kLowBit = plane_low_bit(Bits, Width);
  static constexpr uint8_t kMask = (1 << Width) - 1;

  static constexpr int line(int quad) { return plane_line(Bits, Width, quad); }
  static constexpr int shift(int quad) { return plane_shift(Width, quad); }
};

}  // namespace packmul::detail
