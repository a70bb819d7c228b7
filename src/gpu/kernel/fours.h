// Reading four neighbouring rows at once, for the kernels that wait on memory.
//
// A panel is *whole* if it is full and aligned, and its groups are powers of two. There one load
// brings a line's words of all four rows, and one more their scales. Elsewhere each row is read by
// itself. These kernels count columns in 32 bits, and are given no rows too long for that.
#pragma once

#include "gpu/kernel/scales.h"

/// Whether the panels of a matrix are whole up to row `end`.
INLINE bool are_whole(ARGUMENTS WeightArguments& shape, int64_t matrix, int64_t end) {
  return end <= shape.rows && (matrix * shape.rows & 3) == 0 && shape.regular != 0;
}

/// `find_row` in a whole panel.
INLINE Row find_whole(ARGUMENTS WeightArguments& shape, int64_t matrix, int64_t index) {
  const int lane = int(index) & (kLanes - 1);
  const int64_t overall = matrix * shape.rows + index;
  const int64_t codes_at =
      shape.codes_at + ((overall - lane) * shape.blocks * kBits + lane) * kQuad;
  return {codes_at, kLineBytes, 0, overall - lane, lane, kLanes, overall * shape.groups_per_row};
}

PACKMUL_CONSTANT int kSuperOffsetBits = kOffset == Offset::kCoded ? kSuperBits : 0;

/// In a whole panel, where the numbers of four rows lie. Fields that the format lacks lead nowhere.
struct FourFields {
  const DEVICE uint8_t* scales;
  const DEVICE uint8_t* offsets;
  const DEVICE uint8_t* super_scales;
  const DEVICE uint8_t* super_offsets;
  int64_t first_group;  ///< In the tensor's order.
};

/// Short numbers share words.
INLINE int lane_bytes(int bits) { return bits < 8 ? 4 : bits / 8; }

/// Those of the rows' first group.
INLINE FourFields find_four_fields(Weight weight, Row first) {
  ARGUMENTS WeightArguments& shape = *weight.shape;
  return {find_field(weight, shape.scales, first) + first.lane * lane_bytes(kScaleBits),
          find_field(weight, shape.offsets, first) + first.lane * lane_bytes(kOffsetBits),
          find_field(weight, shape.super_scales, first) + first.lane * lane_bytes(kSuperBits),
          find_field(weight, shape.super_offsets, first) + first.lane * lane_bytes(kSuperBits),
          first.first_group};
}

/// In a whole panel, the first and the fields serve for all.
struct FourRows {
  Row rows[4];
  FourFields fields;
};

/// The matrix's last row stands in for any that are beyond it.
template <bool Whole>
INLINE FourRows find_four(Weight weight, int64_t matrix, int64_t first) {
  ARGUMENTS WeightArguments& shape = *weight.shape;
  FourRows four = {};
  if (Whole) {
    four.rows[0] = find_whole(shape, matrix, first);
    four.fields = find_four_fields(weight, four.rows[0]);
  }
  UNROLLED for (int i = 0; i < 4; ++i) {
    if (!Whole) four.rows[i] = find_row(shape, matrix, least(first + i, shape.rows - 1));
  }
  return four;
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

INLINE uint32_t shifted(uint32_t index, int shift) { return index >> (shift < 31 ? shift : 31); }

/// In a whole panel, the group that holds `column`.
INLINE uint32_t group_at(Weight weight, int column) {
  const int last = int(weight.shape->columns) - 1;
  return shifted(uint32_t(column < last ? column : last), int(weight.shape->group.shift));
}

INLINE uint32_t bytes_before(uint32_t index, int bits) {
  return (bits < 8 ? index * bits / 32 : index) * (kLanes * lane_bytes(bits));
}

INLINE const DEVICE uint8_t* find_nested_super(Weight weight, int64_t group) {
  ARGUMENTS WeightArguments& shape = *weight.shape;
  return weight.bytes + shape.super_scales.at + (group >> shape.super_group.shift) * 4;
}

/// From the rows' first group to that of `column`.
INLINE FourFields find_four_scalings(Weight weight, FourFields first, int column) {
  const uint32_t group = group_at(weight, column);
  const uint32_t super = kSuperBits > 0 ? shifted(group, int(weight.shape->super_group.shift)) : 0;
  return {first.scales + bytes_before(group, kScaleBits),
          first.offsets + bytes_before(group, kOffsetBits),
          kIsNested ? find_nested_super(weight, first.first_group + group)
                    : first.super_scales + bytes_before(super, kSuperBits),
          first.super_offsets + bytes_before(super, kSuperBits), first.first_group + group};
}

/// Four rows' numbers as memory gave them, so that nothing has had to wait for it yet.
struct LoadedNumbers {
  Words words;
  Words next;
};

INLINE LoadedNumbers load_four_numbers(const DEVICE uint8_t* from, int bits, uint32_t index) {
  LoadedNumbers loaded = {};
  if (bits == 8) {
    loaded.words.at[0] = get<uint32_t>(from, 0);
  } else if (bits == 16) {
    const uint64_t all = get<uint64_t>(from, 0);
    loaded.words.at[0] = uint32_t(all);
    loaded.words.at[1] = uint32_t(all >> 32);
  } else if (bits > 0) {
    loaded.words = get_words(from);
    if (runs_on(bits, int(index * bits & 31))) loaded.next = get_words(from + kLineBytes);
  }
  return loaded;
}

INLINE uint32_t number_in(THREAD const LoadedNumbers& loaded, int bits, uint32_t index, int i) {
  if (bits == 32) return loaded.words.at[i];
  if (bits == 16) return loaded.words.at[i / 2] >> i % 2 * 16 & 0xFFFFU;
  if (bits == 8) return loaded.words.at[0] >> i * 8 & 0xFFU;
  return cut_number(loaded.words.at[i], loaded.next.at[i], bits, int(index * bits & 31));
}

struct LoadedScalings {
  LoadedNumbers scales;
  LoadedNumbers offsets;
  LoadedNumbers super_scales;
  LoadedNumbers super_offsets;
};

INLINE LoadedScalings load_four_scalings(Weight weight, FourFields first, int column) {
  const FourFields places = find_four_scalings(weight, first, column);
  const uint32_t group = group_at(weight, column);
  LoadedScalings loaded = {load_four_numbers(places.scales, kScaleBits, group),
                           load_four_numbers(places.offsets, kOffsetBits, group),
                           load_four_numbers(places.super_scales, kIsNested ? 0 : kSuperBits, 0),
                           load_four_numbers(places.super_offsets, kSuperOffsetBits, 0)};
  UNROLLED for (int i = 0; i < 4; ++i) {
    if (!kIsNested) break;
    const int64_t own = places.first_group + i * weight.shape->groups_per_row;
    loaded.super_scales.words.at[i] = get<uint32_t>(find_nested_super(weight, own), 0);
  }
  return loaded;
}

INLINE StoredScaling stored_scaling(Weight weight, THREAD const LoadedScalings& loaded, int column,
                                    int i) {
  const uint32_t group = group_at(weight, column);
  return {number_in(loaded.scales, kScaleBits, group, i),
          number_in(loaded.offsets, kOffsetBits, group, i),
          number_in(loaded.super_scales, kSuperBits, 0, i),
          number_in(loaded.super_offsets, kSuperOffsetBits, 0, i)};
}

struct FourScalings {
  Scaling rows[4];
};

template <bool Whole>
INLINE FourScalings get_four_scalings(Weight weight, THREAD const FourRows& four, int column) {
  FourScalings scalings = {};
  LoadedScalings loaded = {};
  if (Whole) loaded = load_four_scalings(weight, four.fields, column);
  UNROLLED for (int i = 0; i < 4; ++i) {
    scalings.rows[i] = Whole ? decode_scaling(weight, stored_scaling(weight, loaded, column, i))
                             : get_scaling(weight, four.rows[i], column);
  }
  return scalings;
}

/// Adds a span's share to a sum, given its products with the bare elements and its inputs' total.
INLINE float add_span(float sum, Scaling scaling, float products, float total) {
  if (kHasOffset) sum = multiply_add(scaling.offset, total, sum);
  return multiply_add(scaling.scale, products * kUnit, sum);
}
