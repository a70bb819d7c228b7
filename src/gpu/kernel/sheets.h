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
