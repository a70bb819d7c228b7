// Reading four neighbouring rows at once, for the kernels that wait on memory.
//
// A panel is *whole* if it is full and aligned, and its groups are powers of two. There one load
// brings a line's words of all four rows, and one more their scales. Elsewhere each row is read by
// itself. These kernels count columns in 32 bits, and are given no rows too long for that.
#pragma once

#include "gpu/kernel/weights.h"

struct Four {
  Row rows[4];
};

/// The matrix's last row stands in for any that are beyond it.
INLINE Four find_four(ARGUMENTS WeightArguments& shape, int64_t matrix, int64_t first) {
  Four four;
  UNROLLED for (int i = 0; i < 4; ++i) {
    four.rows[i] = find_row(shape, matrix, least(first + i, shape.rows - 1));
  }
  return four;
}

/// Whether the panels of a matrix are whole up to row `end`.
INLINE bool are_whole(ARGUMENTS WeightArguments& shape, int64_t matrix, int64_t end) {
  return end <= shape.rows && (matrix * shape.rows & 3) == 0 && shape.group.shift >= 0 &&
         (kScaleIsNested || shape.interleaved_scales != 0);
}

struct FourCodes {
  Codes rows[4];
};

template <bool Whole>
INLINE FourCodes get_four_codes(Weight weight, THREAD const Four& four, int block, int octet) {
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

/// In a whole panel whose scales are interleaved: those of four rows at `column`, in the array at
/// `at`.
INLINE const DEVICE uint8_t* find_four_stored(Weight weight, Row first, int64_t at, int column) {
  const int last = int(weight.shape->columns) - 1;
  const uint32_t group =
      uint32_t(column < last ? column : last) >> int(least(weight.shape->group.shift, 31));
  return weight.bytes + at + first.base * kScaleBytes + group * (kLanes * kScaleBytes);
}

INLINE Words get_four_stored(const DEVICE uint8_t* scales) {
  if (kScaleBytes == 4) return get_words(scales);
  const uint64_t all =
      kScaleBytes == 2 ? get<uint64_t>(scales, 0) : uint64_t(get<uint32_t>(scales, 0));
  const int bits = kScaleBytes == 2 ? 16 : 8;
  Words stored;
  UNROLLED for (int i = 0; i < 4; ++i) stored.at[i] =
      uint32_t(all >> bits * i) & ((1U << bits) - 1);
  return stored;
}

struct FourScalings {
  Scaling rows[4];
};

template <bool Whole>
INLINE FourScalings get_four_scalings(Weight weight, THREAD const Four& four, int column) {
  FourScalings scalings = {};
  if (!Whole || kScaleIsNested) {
    UNROLLED for (int i = 0; i < 4; ++i) {
      scalings.rows[i] = get_scaling(weight, four.rows[i], column);
    }
    return scalings;
  }
  const Words scales =
      get_four_stored(find_four_stored(weight, four.rows[0], weight.shape->scales_at, column));
  UNROLLED for (int i = 0; i < 4; ++i) scalings.rows[i].scale =
      decode_scale(weight, scales.at[i], 0);
  if (kHasOffset) {
    const Words offsets =
        get_four_stored(find_four_stored(weight, four.rows[0], weight.shape->offsets_at, column));
    UNROLLED for (int i = 0; i < 4; ++i) scalings.rows[i].offset =
        decode_scale(weight, offsets.at[i], 0);
  }
  return scalings;
}

/// Adds a span's share to a sum, given its products with the bare elements and its inputs' total.
INLINE float add_span(float sum, Scaling scaling, float products, float total) {
  if (kHasOffset) sum = multiply_add(scaling.offset, total, sum);
  return multiply_add(scaling.scale, products * kUnit, sum);
}
