// A spec as text: in our layout, and wherever else a resident buffer needs describing.
#pragma once

#include <string>

#include "format/spec.h"
#include "layout/json.h"

namespace packmul::detail {

/// The version of our layout that this release writes. It reads this one and every earlier one.
inline constexpr int64_t kLayoutVersion = 1;

RecordWriter spec_record(const Spec& spec);
Spec read_spec(const std::string& op, const ArrayView& text);

}  // namespace packmul::detail
