#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "format/spec.h"

namespace packmul::detail {

/// For reading part of a weight in our layout: how much of each tensor's first axis belongs to one
/// index of the weight's. A tensor that is not named is needed whole. There are none if neighbours
/// share a byte, a group or a super-group.
std::optional<std::map<std::string, int64_t>> slice_lengths(const Spec& spec);

}  // namespace packmul::detail
