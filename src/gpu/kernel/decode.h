// Decodes a rectangle of a packed tensor: all of it for `dequantize`, or a part for a dense
// product. A block takes sixteen rows by `kDecodedStrip` columns, and so reads whole lines.
#pragma once

#include "gpu/kernel/fours.h"
#include "gpu/kernel/values.h"

typedef DecodeArguments Arguments;

struct Shared {
  Table table;
};

/// A block's part of the rectangle, and where its first row is held.
struct Strip {
  int64_t row;
  int64_t column;
  int64_t matrix;
  int64_t held_row;
};

/// A thread takes an octet of four rows at a time. Only `dequantize` needs the CPU's roundings.
template <int Type, bool Dequantizes>
INLINE void decode_whole(Thread self, ARGUMENTS Arguments& given, Weight weight, Strip strip,
                         DEVICE uint8_t* out) {
  const int lane = self.index / 8 & 3;
  const int octet = self.warp * 8 + (self.index & 7);
  FourRows four = find_four<true>(weight, strip.matrix, strip.held_row + lane * 4);
  const int size = Type == kFloat32 ? 4 : 2;
  const int64_t stride = given.columns * size;
  out += (strip.row + lane * 4) * stride + (strip.column + octet * kOctet) * size;
  const uint32_t first = uint32_t(given.first_column + strip.column);
  const uint32_t end = first + uint32_t(least(kDecodedStrip, given.columns - strip.column));
  four.rows[0].codes_at += int64_t((first + octet * kOctet) / kBlock) * (kBits * kLineBytes);
  for (uint32_t column = first + octet * kOctet; column < end; column += kThreads * 2) {
    const FourCodes codes = get_four_codes<true>(weight, four, 0, self.index & 3);
    four.rows[0].codes_at += kThreads * 2 / kBlock * kBits * kLineBytes;
    const FourScalings scalings = get_four_scalings<true>(weight, four, int(column));
    UNROLLED for (int row = 0; row < 4; ++row) {
      Floats values;
      UNROLLED for (int i = 0; i < kOctet; ++i) {
        const float element = element_of(weight, codes.rows[row].quads[i / 4], i % 4);
        const Scaling scaling = scalings.rows[row];
        values.at[i] = Dequantizes  ? saturated(Type, value_of(element, scaling))
                       : kHasOffset ? multiply_add(element * kUnit, scaling.scale, scaling.offset)
                                    : value_of(element, scaling);
      }
      put_floats(out + row * stride, Type, true, {0, kOctet, 1}, values);
    }
    out += kThreads * 2 * size;
  }
}

template <int Type>
INLINE void decode_whole_to(Thread self, ARGUMENTS Arguments& given, Weight weight, Strip strip,
                            DEVICE uint8_t* out) {
  if (given.saturates != 0) {
    decode_whole<Type, true>(self, given, weight, strip, out);
  } else {
    decode_whole<Type, false>(self, given, weight, strip, out);
  }
}

INLINE void decode_any(Thread self, ARGUMENTS Arguments& given, Weight weight, Strip strip,
                       DEVICE uint8_t* out) {
  const int per_row = kThreads / kLanes;
  const int64_t index = strip.row + self.index / per_row;
  if (index >= given.rows) return;
  const int64_t overall = given.first_row + index;
  const int64_t matrix = overall < given.weight.rows ? 0 : overall / given.weight.rows;
  const Row row = find_row(given.weight, matrix, overall - matrix * given.weight.rows);
  const int64_t within = given.inner == 1 ? 0 : index % given.inner;
  const int64_t start = (index - within) * given.columns + within;
  const int64_t end = least(strip.column + kDecodedStrip, given.columns);
  const int dtype = int(given.out.dtype);
  for (int64_t column = strip.column + self.index % per_row * kOctet; column < end;
       column += per_row * kOctet) {
    Floats values = get_values(weight, row, given.first_column + column);
    if (given.saturates != 0) {
      UNROLLED for (int i = 0; i < kOctet; ++i) values.at[i] = saturated(dtype, values.at[i]);
    }
    put_floats(out, dtype, given.out.aligned != 0,
               {start + column * given.inner, given.columns - column, given.inner}, values);
  }
}

INLINE void run(Thread self, SHARED Shared& shared, ARGUMENTS Arguments& given,
                const DEVICE uint8_t* packed, DEVICE uint8_t* out) {
  const Weight weight = open_weight(self, given.weight, packed, shared.table, 1.0F);
  const uint32_t strips = uint32_t(pieces(given.columns, kDecodedStrip));
  const int64_t row = int64_t(uint32_t(self.block) / strips) * kLanes;
  const int64_t overall = given.first_row + row;
  const int64_t matrix = overall < given.weight.rows ? 0 : overall / given.weight.rows;
  const Strip strip = {row, int64_t(uint32_t(self.block) % strips) * kDecodedStrip, matrix,
                       overall - matrix * given.weight.rows};
  if (kOrdered || given.in_octets == 0 || row + kLanes > given.rows ||
      (strip.held_row & (kLanes - 1)) != 0 ||
      !are_whole(given.weight, matrix, strip.held_row + kLanes)) {
    decode_any(self, given, weight, strip, out);
  } else if (given.out.dtype == kFloat32) {
    decode_whole_to<kFloat32>(self, given, weight, strip, out);
  } else if (given.out.dtype == kFloat16) {
    decode_whole_to<kFloat16>(self, given, weight, strip, out);
  } else {
    decode_whole_to<kBFloat16>(self, given, weight, strip, out);
  }
}
