// The packing that most tools share: each row is one little-endian stream of bits, in which bit j
// of code k is bit k * bits + j. The 4-bit codes 1, 2 are the byte 0x21.
#pragma once

#include <cstdint>

#include "packmul/array.h"

namespace packmul::detail {

/// The shape that rows of codes take as streams of `word`s. The last word is padded with zeros.
Shape stream_shape(Shape codes, int bits, DType word);

/// Packs uint8 codes along their last axis.
Array pack_bits(const Array& codes, int bits, DType word);

/// Fills `codes` from a stream that has their `stream_shape`.
void unpack_bits(const ArrayView& stream, int bits, const Array& codes);

}  // namespace packmul::detail
