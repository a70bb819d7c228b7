// Decoding a packed weight, or some of its rows, to floats.
#pragma once

#include <cstdint>
#include <span>

#include "tensor/packed.h"

namespace packmul::detail::cpu {

void dequantize(const Packed& weight, const MutableArrayView& out);

/// Row `ids[i]` of a 2-D tensor goes to row i of `out`.
void embedding(const Packed& weight, std::span<const int64_t> ids, const MutableArrayView& out);

}  // namespace packmul::detail::cpu
