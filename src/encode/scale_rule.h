#pragma once

#include <cstdint>

namespace packmul::detail {

/// How a scale becomes a power of two.
enum class ScaleRule : uint8_t { kFloor, kCeil, kEven, kRceil, kRound };

}  // namespace packmul::detail
