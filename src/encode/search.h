// Our own method: looking for the scale and offset that suit a group best.
#pragma once

#include <cstdint>
#include <optional>

#include "encode/method.h"

namespace packmul::detail {

/// Under double quantization, the 256 scales that one group may have.
struct NestedScales {
  uint8_t code(float scale) const { return book->nearest((scale - offset) / second_level); }
  float scale(uint8_t code) const { return (*table)[code] * second_level + offset; }

  const Codebook* book;
  const Table* table;
  float second_level;
  float offset;
};

/// Improves on a group's `codes` and `stored` scaling, or leaves them. The result is storable as
/// is. Unless the encoding's importance was measured, the plain sum of squared errors never rises.
Scaling search(const Encoding& encoding, const Group& group, Scaling stored, uint8_t* codes,
               const std::optional<NestedScales>& nested = std::nullopt);

}  // namespace packmul::detail
