// What GPTQ, AWQ and compressed-tensors have in common: integers in offset binary, matrices that
// are stored on their side, and groups in act-order.
#pragma once

#include <string_view>

#include "layout/exchange.h"

namespace packmul::detail {

/// A matrix of any type, with its axes swapped.
Array transposed(const ArrayView& matrix);

/// Between two's complement in `bits` and offset binary, in place.
void flip_signs(const Array& codes, int bits);

/// An integer tensor as unsigned codes in its own order, less a zero point for each group.
struct ZeroPointed {
  Array codes;
  Array zeros;  ///< uint8, like the scales.
};

/// Throws unless the tensor is a matrix of `intN`, or of `affineN` with zero points.
ZeroPointed zero_pointed(const Export& out);

/// The group of each column, as int32. All rows must agree.
Array group_indices(const Export& out);

/// `parts` has its codes in the tensor's own order. This holds them by the groups in `name`.
void apply_group_indices(const Import& in, std::string_view name, Parts& parts);

}  // namespace packmul::detail
