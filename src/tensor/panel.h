// The order that codes are held in, the same for every format and instruction set.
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

#include <cstdint>

namespace packmul::detail {

inline constexpr int kLanes = 16;
inline constexpr int kQuad = 4;
inline constexpr int kLineBytes = kLanes * kQuad;
inline constexpr int kQuadsPerBlock = 8;
inline constexpr int kBlock = kQuadsPerBlock * kQuad;

/// Where the `Width`-bit plane of quad `quad` lies in a block of `Bits`-bit codes.
/// Wider planes come first and hold the lower bits.
template <int Bits, int Width>
struct Plane {
  static constexpr bool kPresent = (Bits & Width) != 0;
  /// The plane's lowest bit within a code, which is also its first line.
  static constexpr int kLowBit = Bits & ~(2 * Width - 1);
  static constexpr uint8_t kMask = (1 << Width) - 1;

  static constexpr int line(int quad) { return kLowBit + quad * Width / 8; }
  static constexpr int shift(int quad) { return quad * Width % 8; }
};

}  // namespace packmul::detail
