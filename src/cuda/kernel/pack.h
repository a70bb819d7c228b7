// Moves codes, a byte to each in the tensor's order, into planes. A thread makes one block.
#pragma once

#include "gpu/kernel/weights.h"

using Arguments = PackArguments;

struct Shared {};

INLINE void run(Thread self, Shared&, const Arguments& given, const uint8_t* codes,
                uint8_t* packed) {
  const WeightArguments& shape = given.weight;
  const int64_t strips = pieces(shape.columns, kStrip);
  const int64_t overall = self.block / strips * kLanes + self.index % kLanes;
  const int64_t block = self.block % strips * (kStrip / kBlock) + self.index / kLanes;
  if (overall >= given.rows || block >= shape.blocks) return;
  const int64_t within = overall % shape.inner;
  codes += (overall - within) * shape.columns + within;

  uint32_t lines[kBits]{};
  UNROLLED for (int i = 0; i < kBlock; ++i) {
    const int64_t column = block * kBlock + i;
    const uint32_t code = (column < shape.columns ? codes[column * shape.inner] : 0) ^ kZero;
    UNROLLED for (int width = 1; width <= 8; width *= 2) {
      if ((kBits & width) == 0) continue;
      const uint32_t field = code >> plane_low_bit(kBits, width) & ((1U << width) - 1);
      lines[plane_line(kBits, width, i / kQuad)] |=
          field << (plane_shift(width, i / kQuad) + i % kQuad * 8);
    }
  }
  const Row row = find_row(shape, overall / shape.rows, overall % shape.rows);
  UNROLLED for (int line = 0; line < kBits; ++line) {
    put(packed + row.codes_at + (block * kBits + line) * row.line_bytes, 0, lines[line]);
  }
}
