// The rows and codes of a packed tensor, in the order that the CPU holds them too.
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

/// Where a row's numbers lie. Column c is in its group `(start + c) / group`.
struct Row {
  int64_t codes_at;
  int line_bytes;
  int64_t start;
  // Unless groups straddle rows, scales are interleaved: the first row of the panel, this row's
  // place in it, and its width.
  int64_t panel;
  int lane;
  int step;
  int64_t first_group;  ///< In the tensor's order.
};

INLINE Row find_row(ARGUMENTS WeightArguments& shape, int64_t matrix, int64_t index) {
  const int lane = int(index) & (kLanes - 1);
  const int width = int(least(kLanes, shape.rows - (index - lane)));
  const int64_t overall = matrix * shape.rows + index;
  const int64_t first = overall - lane;
  const int64_t codes_at = shape.codes_at + (first * shape.blocks * kBits + lane) * kQuad;
  if (shape.rows_start_groups == 0)
    return {codes_at, width * kQuad, overall * shape.columns, 0, 0, 1, 0};
  const int64_t within = shape.inner == 1 ? 0 : overall % shape.inner;
  return {codes_at,
          width * kQuad,
          0,
          first,
          lane,
          width,
          (overall - within) * shape.groups_per_row + within};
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
