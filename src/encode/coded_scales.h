// Scales and offsets that are themselves coded: under a super scale, or as zero points.
#pragma once

#include "encode/search.h"

namespace packmul::detail {

/// What a group of `parts` may have, given the scales that it shares with others.
Choices choices_for(const Parts& parts, const Scalings& scalings, int64_t group);

/// Stores the nearest that those allow.
void store_scaling(const Parts& parts, int64_t group, const Choices& choices, Scaling scaling);

/// Rounds into a format with integer scales. Each group is fitted by itself, the largest scale of a
/// super-group then sets its step, and the values are rounded under the scales that result.
Parts encode_super_groups(const Encoding& encoding, const ArrayView& w);

}  // namespace packmul::detail
