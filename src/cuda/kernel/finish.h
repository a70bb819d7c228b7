// Makes results of float32 sums, from a dense product or from slices of the inputs. Slices are
// added in order, then the bias, and only then is anything narrowed.
#pragma once

#include "cuda/kernel/early_start.h"
#include "gpu/kernel/results.h"

using Arguments = FinishArguments;

struct Shared {};

INLINE void run(Thread self, Shared&, const Arguments& given, const uint8_t* sums, uint8_t* out,
                const uint8_t* extra) {
  const uint32_t octets = uint32_t(pieces(given.columns, kOctet));
  const uint32_t item = uint32_t(self.block) * kThreads + self.index;
  const int64_t row = item / octets;
  const int64_t column = int64_t(item % octets) * kOctet;
  take_turn();
  if (row >= given.rows) return;
  Floats totals{};
  _Pragma("unroll 4") for (int slice = 0; slice < int(given.slices); ++slice) {
    const int64_t first = (slice * given.rows + row) * given.columns + column;
    const Floats own = get_floats(sums, kFloat32, true, {first, given.columns - column, 1});
    UNROLLED for (int i = 0; i < kOctet; ++i) totals.at[i] += own.at[i];
  }
  put_results(given.result, out, extra, 0, row, given.first_column + column, totals);
}
