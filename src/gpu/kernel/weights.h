// The decoder: codes and scales of a packed tensor, in the order that the CPU holds them too.
#pragma once

#include "gpu/kernel/arrays.h"
#include "tensor/planes.h"

/// For formats that are not integers: the table, in a block's own memory.
struct Table {
  float entries[kIsInteger ? 1 : 1 << kBits];
};

struct Weight {
  ARGUMENTS WeightArguments* shape;
  const DEVICE uint8_t* bytes;
  const SHARED Table* table;
};

/// All of a block's threads call this together. The table's entries are multiplied by `gain`.
INLINE Weight open_weight(Thread self, ARGUMENTS WeightArguments& shape,
                          const DEVICE uint8_t* bytes, SHARED Table& table, float gain) {
  if (!kIsInteger) {
    for (int code = self.index; code < 1 << kBits; code += kThreads) {
      const bool own = kBits == 8 && shape.table_at != 0;
      table.entries[code] =
          gain * (own ? get<float>(bytes + shape.table_at, code) : float_of(kTable[code]));
    }
    wait_for_block();
  }
  return {&shape, bytes, &table};
}

INLINE int64_t divide(int64_t value, ARGUMENTS Divisor& divisor) {
  return divisor.shift >= 0 ? value >> divisor.shift : value / divisor.by;
}

/// Where a row's numbers lie. The scale of column c is number `base + (start + c) / group * step`.
struct Row {
  int64_t codes_at;
  int line_bytes;
  int64_t start;
  int64_t base;
  int64_t step;
};

INLINE Row find_row(ARGUMENTS WeightArguments& shape, int64_t matrix, int64_t index) {
  const int lane = int(index) & (kLanes - 1);
  const int width = int(least(kLanes, shape.rows - (index - lane)));
  const int64_t overall = matrix * shape.rows + index;
  const int64_t first = overall - lane;
  Row row = {shape.codes_at + (first * shape.blocks * kBits + lane) * kQuad, width * kQuad, 0, 0,
             1};
  if (shape.interleaved_scales != 0) {
    row.base = first * shape.groups_per_row + lane;
    row.step = width;
  } else if (shape.rows_start_groups == 0) {
    row.start = overall * shape.columns;
  } else {
    const int64_t within = shape.inner == 1 ? 0 : overall % shape.inner;
    row.base = (overall - within) * shape.groups_per_row + within;
    row.step = shape.inner;
  }
  return row;
}

/// An octet of codes, a byte to each.
struct Codes {
  uint32_t quads[2];
};

/// What a plane's word gives to the codes of a quad.
INLINE uint32_t field_of(uint32_t word, int width, int quad) {
  const uint32_t mask = ((1U << width) - 1) * 0x01010101U;
  return (word >> plane_shift(width, quad) & mask) << plane_low_bit(kBits, width);
}

/// Only the widest plane keeps the two quads of an octet in different lines.
INLINE int line_of(int width, int octet, int which) {
  return plane_line(kBits, width, 2 * octet) + (width == 8 ? which : 0);
}

INLINE Codes get_codes(Weight weight, Row row, int64_t block, int octet) {
  const DEVICE uint8_t* lines = weight.bytes + row.codes_at + block * (kBits * row.line_bytes);
  Codes codes = {{0, 0}};
  UNROLLED for (int power = 0; power < 4; ++power) {
    const int width = 1 << power;
    UNROLLED for (int which = 0; which < 2; ++which) {
      if ((kBits & width) == 0) continue;
      const uint32_t word = get<uint32_t>(lines + line_of(width, octet, which) * row.line_bytes, 0);
      codes.quads[which] |= field_of(word, width, 2 * octet + which);
    }
  }
  return codes;
}

/// A table entry is this times `kUnit`.
INLINE float element_of(Weight weight, uint32_t quad, int index) {
  // As the fraction of 2^23, a code needs no conversion, which GPUs are slow at.
  if (kIsInteger) return float_of(with_byte(0x4B000000U, quad, index)) - float(8388608 + kZero);
  // Short codes leave room to make four byte offsets with one shift.
  const uint32_t offset =
      kBits <= 6 ? with_byte(0, quad * 4, index) : with_byte(0, quad, index) * 4;
  return *reinterpret_cast<const SHARED float*>(
      reinterpret_cast<const SHARED uint8_t*>(weight.table) + offset);
}

struct Scaling {
  float scale;
  float offset = 0;
};

INLINE uint32_t get_stored(const DEVICE uint8_t* scales, int64_t position) {
  if (kScaleBytes == 4) return get<uint32_t>(scales, position);
  return kScaleBytes == 2 ? uint32_t(get<uint16_t>(scales, position)) : uint32_t(scales[position]);
}

/// Offsets decode the same way. Nested scales lie in the tensor's order.
INLINE float decode_scale(Weight weight, uint32_t stored, int64_t position) {
  if (kScaleBytes == 4) return float_of(stored);
  if (kScaleBytes == 2) return widen(kScaleDType, stored, 0);
  // The top fraction bit turns code 0 into 2^-127 and code 255 into NaN.
  if (kScaleIsPower) return float_of(stored << 23 | (((stored + 1) & 254) == 0 ? 1U << 22 : 0));
  if (!kScaleIsNested) {
    return float_of(kScaleTable[stored]) * get<float>(weight.bytes + kTensorScaleAt, 0);
  }
  ARGUMENTS WeightArguments& shape = *weight.shape;
  const float entry = shape.nested_table_at != 0
                          ? get<float>(weight.bytes + shape.nested_table_at, stored)
                          : float_of(kScaleTable[stored]);
  const int64_t group = divide(position, shape.nested_group);
  return entry * get<float>(weight.bytes + shape.nested_scales_at, group) +
         get<float>(weight.bytes + kNestedOffsetAt, 0);
}

/// Padding counts as part of a row's last group.
INLINE int64_t scale_position(ARGUMENTS WeightArguments& shape, Row row, int64_t column) {
  return row.base + divide(row.start + least(column, shape.columns - 1), shape.group) * row.step;
}

INLINE Scaling get_scaling(Weight weight, Row row, int64_t column) {
  ARGUMENTS WeightArguments& shape = *weight.shape;
  const int64_t at = scale_position(shape, row, column);
  Scaling scaling = {decode_scale(weight, get_stored(weight.bytes + shape.scales_at, at), at),
                     0.0F};
  if (kHasOffset) {
    scaling.offset = decode_scale(weight, get_stored(weight.bytes + shape.offsets_at, at), at);
  }
  return scaling;
}

/// The product and the sum round separately, as on the CPU.
INLINE float value_of(float element, Scaling scaling) {
  const float scaled = element * kUnit * scaling.scale;
  return kHasOffset ? scaled + scaling.offset : scaled;
}

/// The octet that starts at `column`, with zeros past the end of the row.
INLINE Floats get_values(Weight weight, Row row, int64_t column) {
  Floats values = {};
  const int64_t count = weight.shape->columns - column;
  if (count <= 0) return values;
  const Codes codes = get_codes(weight, row, column / kBlock, int(column & (kBlock - 1)) / kOctet);
  Scaling scaling = get_scaling(weight, row, column);
  UNROLLED for (int i = 0; i < kOctet; ++i) {
    if (i > 0 && weight.shape->ragged != 0) scaling = get_scaling(weight, row, column + i);
    const float value = value_of(element_of(weight, codes.quads[i / 4], i % 4), scaling);
    values.at[i] = i < count ? value : 0.0F;
  }
  return values;
}
