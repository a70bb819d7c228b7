// Stored scales and offsets into numbers, as format/scales.h defines them.
#pragma once

#include "gpu/kernel/weights.h"

PACKMUL_CONSTANT bool kIsNested = kScaleType == ScaleType::kDynamic8;

struct Scaling {
  float scale;
  float offset = 0;
};

struct StoredScaling {
  uint32_t scale;
  uint32_t offset;
  uint32_t super_scale;
  uint32_t super_offset;
};

INLINE float number_of(Weight weight, ScaleType type, uint32_t stored) {
  const int64_t own_table = kIsNested ? weight.shape->nested_table_at : 0;
  const int sign = 1 << (kScaleBits - 1 & 7);
  switch (type) {
    case ScaleType::kFloat16: return widen(kFloat16, stored, 0);
    case ScaleType::kBFloat16: return widen(kBFloat16, stored, 0);
    case ScaleType::kE8M0:
      // The top fraction bit turns code 0 into 2^-127 and code 255 into NaN.
      return float_of(stored << 23 | (((stored + 1) & 254) == 0 ? 1U << 22 : 0));
    case ScaleType::kE4M3:
    case ScaleType::kDynamic8:
      return own_table != 0 ? get<float>(weight.bytes + own_table, stored)
                            : float_of(kScaleTable[stored]);
    case ScaleType::kUnsigned: return float(stored);
    case ScaleType::kSigned: return float((int(stored) ^ sign) - sign);
    default: return float_of(stored);
  }
}

INLINE Scaling decode_scaling(Weight weight, StoredScaling stored) {
  float scale = number_of(weight, kScaleType, stored.scale);
  if (kHasTensorScale) scale *= get<float>(weight.bytes + kTensorScaleAt, 0);
  if (kSuperBits > 0) scale *= number_of(weight, kSuperType, stored.super_scale);
  if (kIsNested) scale += get<float>(weight.bytes + kNestedOffsetAt, 0);
  const float code = float(stored.offset);
  switch (kOffset) {
    case Offset::kFloat: return {scale, number_of(weight, kScaleType, stored.offset)};
    case Offset::kCoded:
      return {scale, -(code * number_of(weight, kSuperType, stored.super_offset))};
    case Offset::kZeroPoint: return {scale, -(code * scale)};
    default: return {scale, 0.0F};
  }
}

/// The start of a field's numbers for the panel that `row` is in.
INLINE const DEVICE uint8_t* find_field(Weight weight, ARGUMENTS FieldArguments& field, Row row) {
  return weight.bytes + field.at + row.panel * field.row_bytes;
}

/// A short number from the word that it starts in, and the next if it runs on.
INLINE uint32_t cut_number(uint32_t word, uint32_t next, int bits, int shift) {
  return uint32_t((uint64_t(next) << 32 | word) >> shift) & ((1U << (bits & 7)) - 1);
}

INLINE bool runs_on(int bits, int shift) { return (bits & (bits - 1)) != 0 && shift + bits > 32; }

/// A row's number `index` of a field. `bits` is a constant.
INLINE uint32_t get_number(Weight weight, ARGUMENTS FieldArguments& field, int bits, Row row,
                           int64_t index) {
  const DEVICE uint8_t* numbers = find_field(weight, field, row);
  const int64_t at = (bits < 8 ? index * bits / 32 : index) * row.step + row.lane;
  if (bits == 32) return get<uint32_t>(numbers, at);
  if (bits == 16) return get<uint16_t>(numbers, at);
  if (bits == 8) return numbers[at];
  const int shift = int(index * bits & 31);
  const uint32_t next = runs_on(bits, shift) ? get<uint32_t>(numbers, at + row.step) : 0;
  return cut_number(get<uint32_t>(numbers, at), next, bits, shift);
}

INLINE StoredScaling get_stored_scaling(Weight weight, Row row, int64_t group) {
  ARGUMENTS WeightArguments& shape = *weight.shape;
  StoredScaling stored = {get_number(weight, shape.scales, kScaleBits, row, group), 0, 0, 0};
  if (kOffsetBits > 0) stored.offset = get_number(weight, shape.offsets, kOffsetBits, row, group);
  if (kIsNested) {
    // These lie in the tensor's order.
    const int64_t super = divide(row.first_group + group * shape.inner, shape.super_group);
    stored.super_scale = get<uint32_t>(weight.bytes + shape.super_scales.at, super);
  } else if (kSuperBits > 0) {
    const int64_t super = group >> shape.super_group.shift;
    stored.super_scale = get_number(weight, shape.super_scales, kSuperBits, row, super);
    if (kOffset == Offset::kCoded) {
      stored.super_offset = get_number(weight, shape.super_offsets, kSuperBits, row, super);
    }
  }
  return stored;
}

/// Padding counts as part of a row's last group.
INLINE Scaling get_scaling(Weight weight, Row row, int64_t column) {
  ARGUMENTS WeightArguments& shape = *weight.shape;
  const int64_t group = divide(row.start + least(column, shape.columns - 1), shape.group);
  return decode_scaling(weight, get_stored_scaling(weight, row, group));
}
