// Scales that stand for a block of rows and columns, which we hold repeated over its rows.
#pragma once

#include <string_view>

#include "layout/exchange.h"

namespace packmul::detail {

/// The spec of a tensor of `shape` whose scales are the tensor `name`: one for each matrix, or a
/// grid. Only the group size of a grid whose columns divide the rows' length is inferred.
Spec spec_for_grid(const Import& in, const Format& format, const Shape& shape,
                   std::string_view name);

/// Fills `into`, which is like the scales of `spec`, from the tensor `name`.
void spread_grid(const Import& in, std::string_view name, const Spec& spec, const Array& into);

}  // namespace packmul::detail
