// Copies 16-bit rows into the order that a weight's columns are held in, once for each section of
// its rows. The product can then ignore that there is an order.
#pragma once

#include "gpu/kernel/arrays.h"

using Arguments = ReorderArguments;

struct Shared {};

INLINE void run(Thread self, Shared&, const Arguments& given, const uint8_t* x,
                const uint8_t* packed, uint8_t* out) {
  const uint32_t strips = uint32_t(pieces(given.columns, kThreads));
  const uint32_t line = uint32_t(self.block) / strips;
  const int64_t column = int64_t(uint32_t(self.block) % strips) * kThreads + self.index;
  if (column >= given.columns) return;
  const int64_t section = line / uint32_t(given.rows);
  const int64_t row = line % uint32_t(given.rows);
  const uint32_t place = get<uint32_t>(packed + given.places_at, section * given.columns + column);
  put(out, line * given.columns + least(place, given.columns - 1),
      get<uint16_t>(x, row * given.columns + column));
}
