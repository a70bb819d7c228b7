// Multiplies two sheets: float32 with ordinary arithmetic, since tensor cores would round it to
// TF32, and the other types on tensor cores. Either way a thread holds the sums that tensor cores
// would give it: of four rows by eight columns of its warp's quarter.
#pragma once

#include "cuda/kernel/tensor_cores.h"
#include "gpu/kernel/sheets.h"

struct Square {
  Fragment at[2][4];
};

INLINE Square empty_square() { return {}; }

/// Where sum `i` of fragment (`m`, `n`) lies in the square.
INLINE int row_in_square(Thread self, int m, int i) {
  return self.warp / 2 * kQuarter + m * 16 + i / 2 * 8 + self.index % kWarp / 4;
}
INLINE int column_in_square(Thread self, int n, int i) {
  return self.warp % 2 * kQuarter + n * 8 + self.index % 4 * 2 + i % 2;
}

INLINE void add_float_sheets(Thread self, Square& square, const float* left, const float* right) {
  for (int input = 0; input < kSheetWords; input += 4) {
    UNROLLED for (int sum = 0; sum < 32; ++sum) {
      const int m = sum / 16;
      const int n = sum / 4 % 4;
      const int i = sum % 4;
      const Words a = get_words(left + row_in_square(self, m, i) * kSheetStride + input);
      const Words b = get_words(right + column_in_square(self, n, i) * kSheetStride + input);
      float& total = square.at[m][n].at[i];
      UNROLLED for (int k = 0; k < 4; ++k) {
        total = multiply_add(float_of(a.at[k]), float_of(b.at[k]), total);
      }
    }
  }
}

INLINE void add_sheets(Thread self, Square& square, const float* left, const float* right) {
  if constexpr (kDType == kFloat32) {
    add_float_sheets(self, square, left, right);
    return;
  }
  const int line = self.index % kWarp / 4;
  left += (self.warp / 2 * kQuarter + line) * kSheetStride + self.index % 4;
  right += (self.warp % 2 * kQuarter + line) * kSheetStride + self.index % 4;
  UNROLLED for (int word = 0; word < kSheetWords; word += 8) {
    UNROLLED for (int m = 0; m < 2; ++m) {
      Words a;
      UNROLLED for (int i = 0; i < 4; ++i) {
        a.at[i] = word_of(left[(m * 16 + i % 2 * 8) * kSheetStride + word + i / 2 * 4]);
      }
      UNROLLED for (int n = 0; n < 4; ++n) {
        const float* b = right + n * 8 * kSheetStride + word;
        multiply_fragments(square.at[m][n], a, word_of(b[0]), word_of(b[4]));
      }
    }
  }
}

INLINE void put_square(Thread self, const Square& square, float* sums) {
  UNROLLED for (int sum = 0; sum < 32; ++sum) {
    const int m = sum / 16;
    const int n = sum / 4 % 4;
    const int i = sum % 4;
    const float total = square.at[m][n].at[i];
    sums[row_in_square(self, m, i) * kSumsStride + column_in_square(self, n, i)] =
        kDType == kInt8 ? float(int32_t(word_of(total))) : total;
  }
}
