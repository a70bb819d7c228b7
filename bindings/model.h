#pragma once

#include <vector>

#include "arrays.h"
#include "packmul/model.h"

namespace packmul::bindings {

/// Reads dicts whose keys are the names of the fields. What they leave out keeps its default.
/// A weight is an array, or a `TensorSpec` and its bytes. `held` gets what must outlive the model.
lm::Model read_model(const nb::dict& description, std::vector<Input>& held);

}  // namespace packmul::bindings
