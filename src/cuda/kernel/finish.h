// Adds the bias to float32 sums from a dense product, and narrows them, so that they round once.
#pragma once

#include "gpu/kernel/results.h"

using Arguments = FinishArguments;

struct Shared {};

INLINE void run(Thread self, Shared&, const Arguments& given, const uint8_t* sums, uint8_t* out,
                const uint8_t* extra) {
  const int64_t row = self.block;
  for (int64_t column = self.index; column < given.columns; column += kThreads) {
    put_result(given.result, out, extra, 0, row, given.first_column + column,
               get<float>(sums, row * given.columns + column));
  }
}
