// How `tiles` lays out a block's memory, for the back ends' `Square`s. Each of those provides:
//
//   empty_square()                       zeros
//   add_sheets(self, square, left, right) adds the product of two sheets
//   put_square(self, square, sums)       writes the sums, a row of the left sheet's to each line
#pragma once

#include "gpu/kernel/arrays.h"

/// The words in a line of a sheet.
PACKMUL_CONSTANT int kSheetWords = 32;
// Lines are a little further apart than their length, which spreads them over the banks.
PACKMUL_CONSTANT int kSheetStride = kSheetWords + 4;
PACKMUL_CONSTANT int kSumsStride = kTile + 4;
/// Each of four warps takes a quarter of the square, with this side.
PACKMUL_CONSTANT int kQuarter = kTile / 2;
PACKMUL_CONSTANT int kPerWord = kDType == kFloat32 ? 1 : kDType == kInt8 ? 4 : 2;
PACKMUL_CONSTANT int kSheetInputs = kSheetWords * kPerWord;

/// An octet of a sheet. It runs along a line, or else across eight lines at one input.
struct SheetOctet {
  int line;
  int input;
};

INLINE void stage(SHARED float* sheet, SheetOctet place, bool across, Floats values) {
  const int first = place.line * kSheetStride * kPerWord + place.input;
  if (across || kDType == kFloat32) {
    UNROLLED for (int i = 0; i < kOctet; ++i) {
      const int index = first + i * (across ? kSheetStride * kPerWord : 1);
      if (kDType == kFloat32) {
        sheet[index] = values.at[i];
      } else if (kDType == kInt8) {
        reinterpret_cast<SHARED int8_t*>(sheet)[index] = int8_t(values.at[i]);
      } else {
        reinterpret_cast<SHARED uint16_t*>(sheet)[index] =
            uint16_t(narrow_pair(kDType, values.at[i], 0.0F));
      }
    }
    return;
  }
  UNROLLED for (int i = 0; i < kOctet; i += kPerWord) {
    uint32_t word = 0;
    if (kDType == kInt8) {
      UNROLLED for (int j = 0; j < kPerWord; ++j) {
        word |= (uint32_t(int(values.at[i + j])) & 255) << 8 * j;
      }
    } else {
      word = narrow_pair(kDType, values.at[i], values.at[(i + 1) % kOctet]);
    }
    sheet[(first + i) / kPerWord] = float_of(word);
  }
}

/// The lines and inputs of a factor from a sheet's first on.
struct Window {
  int64_t matrix;
  int64_t line;
  int64_t lines;
  int64_t input;
  int64_t inputs;
};
