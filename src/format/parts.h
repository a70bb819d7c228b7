// A quantized tensor in its plainest form, a byte to a code. Methods and layouts meet here, and
// the scalar reference reads it. It lives only while a tensor is being made or exported.
#pragma once

#include <array>
#include <cstdint>

#include "format/constants.h"
#include "format/spec.h"
#include "packmul/array.h"

namespace packmul::detail {

using Table = std::array<float, 256>;

struct Parts {
  /// Allocates every array that `spec` calls for, uninitialized, and sets the usual tables.
  explicit Parts(Spec spec);

  Spec spec;
  Array codes;          ///< uint8, in the tensor's shape, each below 2^bits.
  Array scales;         ///< As stored: `spec.scale_dtype`, `spec.scale_shape()`.
  Array offsets;        ///< Like the scales, or empty.
  Array nested_scales;  ///< float32, or empty.
  Constants constants;
  Table table;
  Table nested_table;
};

/// The codes of a signed format, extended to int8.
Array signed_codes(const Parts& parts);

/// The table of dynamic8, which double quantization codes scales in.
const Table& dynamic_table();

/// Turns stored scales into numbers.
struct ScaleDecoder {
  ScaleType type;
  Constants constants;
  int64_t nested_group_size;
  const void* nested_scales;
  const float* nested_table;

  /// The scale of `group`, which is element `position` of `stored`. Offsets decode the same way.
  float operator()(const void* stored, int64_t position, int64_t group) const {
    switch (type) {
      case ScaleType::kFloat32: return load<float>(stored, position);
      case ScaleType::kFloat16: return from_f16(load<uint16_t>(stored, position));
      case ScaleType::kBFloat16: return from_bf16(load<uint16_t>(stored, position));
      case ScaleType::kE8M0: return from_e8m0(load<uint8_t>(stored, position));
      case ScaleType::kE4M3:
        return from_e4m3(load<uint8_t>(stored, position)) * constants.tensor_scale;
      case ScaleType::kNested: break;
    }
    return nested(load<uint8_t>(stored, position),
                  load<float>(nested_scales, group / nested_group_size));
  }

  float nested(uint8_t code, float second_level) const {
    return nested_table[code] * second_level + constants.nested_offset;
  }
};

ScaleDecoder scale_decoder(const Parts& parts);

/// The meaning of every format. Product and sum round separately, and a format without offsets
/// adds none, which keeps the sign of a zero.
inline float decode(float entry, float scale, float offset, bool has_offset) {
  return has_offset ? entry * scale + offset : entry * scale;
}

}  // namespace packmul::detail
