// A spec as text: in our layout, and wherever else a resident buffer needs describing.
#pragma once

#include <string>

#include "format/spec.h"
#include "layout/json.h"

namespace packmul::detail {

/// The newest version of our layout. This release reads it and every earlier one.
inline constexpr int64_t kLayoutVersion = 2;

/// The lowest version that holds a tensor, which is what gets written, so that earlier releases
/// read what they can.
int64_t layout_version(const Spec& spec);

RecordWriter spec_record(const Spec& spec);
Spec read_spec(const std::string& op, const ArrayView& text);

}  // namespace packmul::detail
