// Multiplies two sheets of float32 with SIMD-group matrices.
#pragma once

#include "gpu/kernel/sheets.h"

PACKMUL_CONSTANT int kSide = 8;
PACKMUL_CONSTANT int kMatrices = kQuarter / kSide;

struct Square {
  metal::simdgroup_float8x8 at[kMatrices * kMatrices];
};

INLINE Square empty_square() {
  Square square;
  UNROLLED for (int i = 0; i < kMatrices * kMatrices; ++i) {
    square.at[i] = metal::make_filled_simdgroup_matrix<float, 8>(0.0F);
  }
  return square;
}

INLINE void add_sheets(Thread self, THREAD Square& square, const SHARED float* left,
                       const SHARED float* right) {
  left += self.warp / 2 * kQuarter * kSheetStride;
  right += self.warp % 2 * kQuarter * kSheetStride;
  for (int input = 0; input < kSheetWords; input += kSide) {
    metal::simdgroup_float8x8 rows[kMatrices];
    metal::simdgroup_float8x8 columns[kMatrices];
    UNROLLED for (int i = 0; i < kMatrices; ++i) {
      const int corner = i * kSide * kSheetStride + input;
      metal::simdgroup_load(rows[i], left + corner, kSheetStride, ulong2(0, 0), false);
      metal::simdgroup_load(columns[i], right + corner, kSheetStride, ulong2(0, 0), true);
    }
    UNROLLED for (int i = 0; i < kMatrices * kMatrices; ++i) {
      metal::simdgroup_multiply_accumulate(square.at[i], rows[i / kMatrices],
                                           columns[i % kMatrices], square.at[i]);
    }
  }
}

INLINE void put_square(Thread self, THREAD Square& square, SHARED float* sums) {
  sums += self.warp / 2 * kQuarter * kSumsStride + self.warp % 2 * kQuarter;
  UNROLLED for (int i = 0; i < kMatrices * kMatrices; ++i) {
    const int corner = (i / kMatrices * kSumsStride + i % kMatrices) * kSide;
    metal::simdgroup_store(square.at[i], sums + corner, kSumsStride, ulong2(0, 0), false);
  }
}
