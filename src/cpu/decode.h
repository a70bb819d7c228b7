// Decoding a packed weight, or some of its rows, to floats.
#pragma once

#include <cstdint>
#include <span>

#include "tensor/packed.h"

namespace packmul::detail::cpu {

void dequantize(const Packed& weight, const MutableArrayView& out);

/// Row `ids[i]` of a 2-D tensor goes to row i of `out`.
void embedding(const Packed& weight, std::span<const int64_t> ids, const MutableArrayView& out);

/// For a tensor grouped along axis 0: `count` consecutive elements of its slice `index`.
void decode_across(const Packed& weight, int64_t index, int64_t first, int64_t count, float* to);

}  // namespace packmul::detail::cpu
