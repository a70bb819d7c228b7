// Choosing and joining along a tensor's first axis. No value changes.
#pragma once

#include <span>
#include <string_view>

#include "format/parts.h"

namespace packmul::detail {

/// The spec of `length` indices of the first axis, after any of these operations. Each index needs
/// groups and scales of its own. So nested scales become the float32 numbers that they stand for,
/// and flattened groups that straddle indices are cut into equal shorter ones.
Spec spec_of_rows(std::string_view op, const Spec& spec, int64_t length);

/// The same tensor, as the only index of a new first axis.
Spec with_leading_axis(Spec spec);
Parts with_leading_axis(const Parts& parts);

/// The matrix in a stack of one.
Spec only_matrix(Spec spec);

/// The same values, with nothing that would keep them from joining others of their format: a
/// tensor scale goes to each row, and if `ordered`, the columns get an order unless they have one.
Parts as_piece(const Parts& parts, bool ordered);

/// Indices may repeat, and come in any order.
Parts take_rows(const Parts& parts, std::span<const int64_t> rows);

/// What a tensor has only one of.
struct Heading {
  Spec spec;
  Constants constants;
  const float* table;
};

/// Throws unless `b` could follow `a`: they may differ only in length and in nested scales.
void check_joinable(const Heading& a, const Heading& b);

/// There must be at least one piece.
Parts concatenate(std::span<const Parts> pieces);

}  // namespace packmul::detail
