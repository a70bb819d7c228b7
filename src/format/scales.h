// Turning stored scales and offsets into numbers, one group at a time. This defines their meaning;
// cpu/kernel/scales.h and gpu/kernel/scales.h do the same for many at once.
#pragma once

#include <array>
#include <cstdint>

#include "format/constants.h"
#include "packmul/format.h"

namespace packmul::detail {

using Table = std::array<float, 256>;

/// The table of `ScaleType::kDynamic8`.
const Table& dynamic_table();

/// A group's scale and offset as numbers.
struct Scaling {
  float scale;
  float offset = 0;
};

/// The bits that are stored for a group. Those that its declaration lacks are not read.
struct StoredScaling {
  uint32_t scale = 0;
  uint32_t offset = 0;
  uint32_t super_scale = 0;
  uint32_t super_offset = 0;
};

struct ScaleDecoder {
  Scales declared;
  Constants constants;
  const float* table;  ///< For `ScaleType::kDynamic8`.

  Scaling operator()(StoredScaling stored) const {
    float scale = number(declared.type, stored.scale);
    if (declared.super_group == kWholeTensor) scale *= constants.tensor_scale;
    if (declared.super_group > 0) scale *= number(declared.super_type, stored.super_scale);
    if (declared.type == ScaleType::kDynamic8) scale += constants.nested_offset;
    const auto code = static_cast<float>(stored.offset);
    switch (declared.offset) {
      case Offset::kNone: break;
      case Offset::kFloat: return {scale, number(declared.type, stored.offset)};
      case Offset::kCoded:
        return {scale, -(code * number(declared.super_type, stored.super_offset))};
      case Offset::kZeroPoint: return {scale, -(code * scale)};
    }
    return {scale};
  }

  float number(ScaleType type, uint32_t stored) const {
    switch (type) {
      case ScaleType::kFloat16: return from_f16(static_cast<uint16_t>(stored));
      case ScaleType::kBFloat16: return from_bf16(static_cast<uint16_t>(stored));
      case ScaleType::kE8M0: return from_e8m0(static_cast<uint8_t>(stored));
      case ScaleType::kE4M3: return from_e4m3(static_cast<uint8_t>(stored));
      case ScaleType::kDynamic8: return table[stored];
      case ScaleType::kUnsigned: return static_cast<float>(stored);
      case ScaleType::kSigned: {
        const int sign = 1 << (declared.bits - 1);
        return static_cast<float>((static_cast<int>(stored) ^ sign) - sign);
      }
      default: return from_bits(stored);
    }
  }
};

/// The meaning of every format. Product and sum round separately, and a format without offsets
/// adds none, which keeps the sign of a zero.
inline float decode(float entry, Scaling scaling, bool has_offset) {
  return has_offset ? entry * scaling.scale + scaling.offset : entry * scaling.scale;
}

}  // namespace packmul::detail
