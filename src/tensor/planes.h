// The order that codes are held in, the same for every format, instruction set and GPU.
//
// Sixteen rows of the matrix make a *panel*. A *line* is 64 bytes of a panel: one 32-bit lane for
// each row. So a vector lane is an output, sums never cross lanes, and one vector holds the
// scales of sixteen rows.
//
// Along a row, four consecutive codes are a *quad* and go to the four bytes of a lane, which is
// what the integer dot-product instructions take. Eight quads are a *block*: 32 codes of b bits
// in b lines. Each code is cut into *planes* of 8, 4, 2 or 1 bits (7 = 4 + 2 + 1), so that no
// field crosses a byte, and a quad comes out of a plane with one shift and one mask.
//
// Rows are padded with zero codes to whole blocks. Panels are not padded: the last one of a
// matrix is narrower, and so are its lines.
#pragma once

#include "base/constant.h"

namespace packmul::detail {

PACKMUL_CONSTANT int kLanes = 16;
PACKMUL_CONSTANT int kQuad = 4;
PACKMUL_CONSTANT int kLineBytes = kLanes * kQuad;
PACKMUL_CONSTANT int kQuadsPerBlock = 8;
PACKMUL_CONSTANT int kBlock = kQuadsPerBlock * kQuad;

/// The lowest bit, within a code of `bits`, of its plane of `width`. That is also the plane's first
/// line in a block: wider planes come first and hold the lower bits.
constexpr int plane_low_bit(int bits, int width) { return bits & ~(2 * width - 1); }

/// The line that holds a quad's share of a plane, and where it lies in each byte.
constexpr int plane_line(int bits, int width, int quad) {
  return plane_low_bit(bits, width) + quad * width / 8;
}
constexpr int plane_shift(int width, int quad) { return quad * width % 8; }

}  // namespace packmul::detail
