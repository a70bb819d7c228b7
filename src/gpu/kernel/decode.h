// Decodes a rectangle of a packed tensor: all of it for `dequantize`, or a part for a dense
// product. A block takes sixteen rows by `kStrip` columns, and so reads whole lines.
#pragma once

#include "gpu/kernel/values.h"

typedef DecodeArguments Arguments;

struct Shared {
  Table table;
};

INLINE void run(Thread self, SHARED Shared& shared, ARGUMENTS Arguments& given,
                const DEVICE uint8_t* packed, DEVICE uint8_t* out) {
  const int per_row = kThreads / kLanes;
  const Weight weight = open_weight(self, given.weight, packed, shared.table, 1.0F);
  const uint32_t strips = uint32_t(pieces(given.columns, kStrip));
  const int64_t index = int64_t(uint32_t(self.block) / strips) * kLanes + self.index / per_row;
  if (index >= given.rows) return;

  const int64_t overall = given.first_row + index;
  const int64_t matrix = overall < given.weight.rows ? 0 : overall / given.weight.rows;
  const Row row = find_row(given.weight, matrix, overall - matrix * given.weight.rows);
  const int64_t within = given.inner == 1 ? 0 : index % given.inner;
  const int64_t start = (index - within) * given.columns + within;
  const int64_t strip = int64_t(uint32_t(self.block) % strips) * kStrip;
  const int dtype = int(given.out.dtype);
  for (int step = self.index % per_row; step < kStrip / kOctet; step += per_row) {
    const int64_t column = strip + step * kOctet;
    Floats values = get_values(weight, row, given.first_column + column);
    if (given.saturates != 0) {
      UNROLLED for (int i = 0; i < kOctet; ++i) values.at[i] = saturated(dtype, values.at[i]);
    }
    put_floats(out, dtype, given.out.aligned != 0,
               {start + column * given.inner, given.columns - column, given.inner}, values);
  }
}
