// A quantized tensor in its plainest form, a byte to a code. Methods and layouts meet here, and
// the scalar reference reads it. It lives only while a tensor is being made or exported.
#pragma once

#include <cstdint>

#include "base/memory.h"
#include "format/scales.h"
#include "format/spec.h"
#include "packmul/array.h"

namespace packmul::detail {

struct Parts {
  /// Allocates every array that `spec` calls for, uninitialized, and sets the usual tables.
  explicit Parts(const Spec& spec);
  /// The same, but for the codes.
  Parts(Spec spec, Array codes);

  const Array& operator[](Field field) const;

  Spec spec;
  Array codes;  ///< uint8, in the tensor's shape, each below 2^bits.
  // One for each `Field`, as `spec.numbers` describes it. An integer takes a byte here too.
  Array scales;
  Array offsets;
  Array super_scales;
  Array super_offsets;
  /// int32, in `spec.places_shape()`: where each column is held. Codes and scales are as held.
  Array places;
  Constants constants;
  Table table;
  Table nested_table;
};

/// The codes of a signed format, extended to int8.
Array signed_codes(const Parts& parts);

/// Element `index` of the tensor, as an index of its codes.
inline int64_t held_index(const Parts& parts, int64_t index) {
  if (!parts.spec.is_ordered()) return index;
  const int64_t columns = parts.spec.shape.back();
  const int64_t row = index / columns;
  const int32_t* places = parts.places.data<int32_t>() + row / parts.spec.section_rows * columns;
  return row * columns + places[index % columns];
}

/// The codes in the tensor's own order.
Array codes_in_order(const Parts& parts);

/// Throws unless each section's places are its columns, once each.
void check_places(std::string_view op, const Parts& parts);

/// Element `index` of an array whose elements are 1, 2 or 4 `bytes`.
inline uint32_t load_bits(const void* array, int64_t bytes, int64_t index) {
  if (bytes == 4) return load<uint32_t>(array, index);
  return bytes == 2 ? load<uint16_t>(array, index) : load<uint8_t>(array, index);
}

/// Rounds `scale` to a float type, E8M0 or E4M3, and makes it element `index` of `scales`.
inline void store_scale(ScaleType type, void* scales, int64_t index, float scale) {
  switch (type) {
    case ScaleType::kFloat16: store(scales, index, to_f16(scale)); break;
    case ScaleType::kBFloat16: store(scales, index, to_bf16(scale)); break;
    case ScaleType::kE8M0: store(scales, index, to_e8m0(scale)); break;
    case ScaleType::kE4M3: store(scales, index, to_e4m3(scale)); break;
    default: store(scales, index, scale);
  }
}

/// The scale and offset of each group of some `Parts`, which must outlive this.
class Scalings {
 public:
  explicit Scalings(const Parts& parts);

  Scaling operator[](int64_t group) const {
    StoredScaling stored{load_bits(parts_.scales.data(), scale_bytes_, group)};
    const Scales& declared = decoder.declared;
    if (declared.offset != Offset::kNone) {
      stored.offset = load_bits(parts_.offsets.data(), offset_bytes_, group);
    }
    if (declared.super_group > 0) read_super_group(group, stored);
    return decoder(stored);
  }

  /// The index of a group's super scale.
  int64_t super_group_of(int64_t group) const;

  ScaleDecoder decoder;

 private:
  void read_super_group(int64_t group, StoredScaling& stored) const;

  const Parts& parts_;
  Grouping grouping_;
  int64_t scale_bytes_;
  int64_t offset_bytes_;
};

/// Every group's scale, or offset, as float32 in the shape of `spec.scale_shape()`.
Array decode_all(const Parts& parts, float Scaling::* which);

}  // namespace packmul::detail
