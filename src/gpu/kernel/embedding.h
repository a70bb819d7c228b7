// Decodes some rows of a table, a block to each. An id outside the table gives NaN.
#pragma once

#include "gpu/kernel/values.h"

typedef EmbeddingArguments Arguments;

struct Shared {
  Table table;
};

INLINE void run(Thread self, SHARED Shared& shared, ARGUMENTS Arguments& given,
                const DEVICE uint8_t* ids, const DEVICE uint8_t* packed, DEVICE uint8_t* out,
                DEVICE uint8_t* fault) {
  const Weight weight = open_weight(self, given.weight, packed, shared.table, 1.0F);
  const bool transposed = given.transposed != 0;
  const int64_t entries = transposed ? given.weight.columns : given.weight.rows;
  const int64_t width = transposed ? given.weight.rows : given.weight.columns;
  const int64_t id = get_integer(ids, int(given.ids_dtype), self.block);
  const bool known = id >= 0 && id < entries;
  if (!known && self.index == 0) put(fault, 0, int32_t(kBadId));

  const int dtype = int(given.out.dtype);
  const int taken = transposed ? 1 : kOctet;
  for (int64_t column = self.index * taken; column < width; column += kThreads * taken) {
    const int skipped = transposed ? int(id) & (kOctet - 1) : 0;
    Floats values = {};
    if (known) {
      values = get_values(weight, find_row(given.weight, 0, transposed ? column : id),
                          transposed ? id - skipped : column);
    }
    UNROLLED for (int i = 0; i < kOctet; ++i) {
      values.at[i] = known ? saturated(dtype, values.at[i]) : not_a_number();
      if (i == skipped) values.at[0] = values.at[i];
    }
    put_floats(out, dtype, given.out.aligned != 0,
               {self.block * width + column, least(taken, width - column), 1}, values);
  }
}
