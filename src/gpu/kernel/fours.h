// Reading four neighbouring rows at once, for the kernels that wait on memory.
//
// A panel is *whole* if it is full and aligned, and its groups are powers of two. There one load
// brings a line's words of all four rows, and one more their scales. Elsewhere each row is read by
// itself. These kernels count columns in 32 bits, and are given no rows too long for that.
#pragma once

#include "gpu/kernel/scales.h"

struct FourRows {
  Row rows[4];
};

/// The matrix's last row stands in for any that are beyond it.
INLINE FourRows find_four(ARGUMENTS WeightArguments& shape, int64_t matrix, int64_t first) {
  FourRows four;
  UNROLLED for (int i = 0; i < 4; ++i) {
    four.rows[i] = find_row(shape, matrix, least(first + i, shape.rows - 1));
  }
  return four;
}

/// Whether the panels of a matrix are whole up to row `end`.
INLINE bool are_whole(ARGUMENTS WeightArguments& shape, int64_t matrix, int64_t end) {
  return end <= shape.rows && (matrix * shape.rows & 3) == 0 && shape.group.shift >= 0 &&
         shape.rows_start_groups != 0;
}

struct FourCodes {
  Codes rows[4];
};

template <bool Whole>
INLINE FourCodes get_four_codes(Weight weight, THREAD const FourRows& four, int block, int octet) {
  FourCodes codes = {};
  if (!Whole) {
    UNROLLED for (int i = 0; i < 4; ++i) {
      codes.rows[i] = get_codes(weight, four.rows[i], block, octet);
    }
    return codes;
  }
  const DEVICE uint8_t* panel = weight.bytes + four.rows[0].codes_at;
  UNROLLED for (int power = 0; power < 4; ++power) {
    const int width = 1 << power;
    UNROLLED for (int which = 0; which < 2; ++which) {
      if ((kBits & width) == 0) continue;
      const uint32_t line = block * kBits + line_of(width, octet, which);
      const Words words = get_words(panel + line * kLineBytes);
      UNROLLED for (int i = 0; i < 4; ++i) {
        codes.rows[i].quads[which] |= field_of(words.at[i], width, 2 * octet + which);
      }
    }
  }
  return codes;
}

/// In a whole panel, the group that holds `column`.
INLINE uint32_t group_at(Weight weight, int column) {
  const int last = int(weight.shape->columns) - 1;
  return uint32_t(column < last ? column : last) >> int(least(weight.shape->group.shift, 31));
}

/// In a whole panel, where number `index` of four rows starts.
INLINE const DEVICE uint8_t* find_four_numbers(Weight weight, ARGUMENTS FieldArguments& field,
                                               int bits, Row first, uint32_t index) {
  const int bytes = bits < 8 ? 4 : bits / 8;
  const uint32_t line = bits < 8 ? index * bits / 32 : index;
  return find_field(weight, field, first) + first.lane * bytes + line * (kLanes * bytes);
}

INLINE Words get_four_numbers(Weight weight, ARGUMENTS FieldArguments& field, int bits, Row first,
                              uint32_t index) {
  const DEVICE uint8_t* from = find_four_numbers(weight, field, bits, first, index);
  Words numbers = {};
  if (bits == 32) return get_words(from);
  if (bits >= 8) {
    const uint64_t all = bits == 16 ? get<uint64_t>(from, 0) : uint64_t(get<uint32_t>(from, 0));
    UNROLLED for (int i = 0; i < 4; ++i) {
      numbers.at[i] = uint32_t(all >> bits * i) & (bits == 16 ? 0xFFFFU : 0xFFU);
    }
  } else if (bits > 0) {
    const int shift = int(index * bits & 31);
    const Words words = get_words(from);
    if (runs_on(bits, shift)) numbers = get_words(from + kLineBytes);
    UNROLLED for (int i = 0; i < 4; ++i) {
      numbers.at[i] = cut_number(words.at[i], numbers.at[i], bits, shift);
    }
  }
  return numbers;
}

struct FourScalings {
  Scaling rows[4];
};

template <bool Whole>
INLINE FourScalings get_four_scalings(Weight weight, THREAD const FourRows& four, int column) {
  FourScalings scalings = {};
  if (!Whole) {
    UNROLLED for (int i = 0; i < 4; ++i) {
      scalings.rows[i] = get_scaling(weight, four.rows[i], column);
    }
    return scalings;
  }
  ARGUMENTS WeightArguments& shape = *weight.shape;
  const Row first = four.rows[0];
  const uint32_t group = group_at(weight, column);
  const int super_bits = kIsNested ? 0 : kSuperBits;
  const uint32_t super = super_bits > 0 ? group >> int(least(shape.super_group.shift, 31)) : 0;
  const Words scales = get_four_numbers(weight, shape.scales, kScaleBits, first, group);
  const Words offsets = get_four_numbers(weight, shape.offsets, kOffsetBits, first, group);
  const Words supers = get_four_numbers(weight, shape.super_scales, super_bits, first, super);
  const Words super_offsets = get_four_numbers(
      weight, shape.super_offsets, kOffset == Offset::kCoded ? super_bits : 0, first, super);
  UNROLLED for (int i = 0; i < 4; ++i) {
    const uint32_t own = kIsNested ? get_nested_super(weight, four.rows[i], group) : supers.at[i];
    scalings.rows[i] =
        decode_scaling(weight, {scales.at[i], offsets.at[i], own, super_offsets.at[i]});
  }
  return scalings;
}

/// Adds a span's share to a sum, given its products with the bare elements and its inputs' total.
INLINE float add_span(float sum, Scaling scaling, float products, float total) {
  if (kHasOffset) sum = multiply_add(scaling.offset, total, sum);
  return multiply_add(scaling.scale, products * kUnit, sum);
}
