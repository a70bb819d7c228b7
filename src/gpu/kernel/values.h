// A packed tensor's values, from its codes and scales.
#pragma once

#include "gpu/kernel/scales.h"

/// The product and the sum round separately, as on the CPU.
INLINE float value_of(float element, Scaling scaling) {
  const float scaled = element * kUnit * scaling.scale;
  return kHasOffset ? scaled + scaling.offset : scaled;
}

/// One value of a row whose columns are held in another order.
INLINE float get_moved(Weight weight, Row row, int64_t column) {
  ARGUMENTS WeightArguments& shape = *weight.shape;
  const int64_t index = row.panel / shape.section_rows * shape.columns + column;
  const int64_t place =
      least(int64_t(get<uint32_t>(weight.bytes + shape.places_at, index)), shape.columns - 1);
  const Codes codes = get_codes(weight, row, place / kBlock, int(place & (kBlock - 1)) / kOctet);
  const uint32_t quad = (place & kQuad) == 0 ? codes.quads[0] : codes.quads[1];
  return value_of(element_of(weight, quad >> 8 * int(place & 3), 0),
                  get_scaling(weight, row, place));
}

/// The octet that starts at `column`, with zeros past the end of the row.
INLINE Floats get_values(Weight weight, Row row, int64_t column) {
  Floats values = {};
  const int64_t count = weight.shape->columns - column;
  if (count <= 0) return values;
  if (kOrdered) {
    for (int i = 0; i < kOctet && i < count; ++i) values.at[i] = get_moved(weight, row, column + i);
    return values;
  }
  const Codes codes = get_codes(weight, row, column / kBlock, int(column & (kBlock - 1)) / kOctet);
  Scaling scaling = get_scaling(weight, row, column);
  UNROLLED for (int i = 0; i < kOctet; ++i) {
    if (i > 0 && weight.shape->ragged != 0) scaling = get_scaling(weight, row, column + i);
    const float value = value_of(element_of(weight, codes.quads[i / 4], i % 4), scaling);
    values.at[i] = i < count ? value : 0.0F;
  }
  return values;
}
