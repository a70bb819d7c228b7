// Reading a model's weights, whichever kind they are.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "packmul/model.h"

namespace packmul::detail::lm {

using namespace packmul::lm;

const Shape& shape_of(const Weight& weight);
int64_t inputs_of(const Linear& linear);
int64_t outputs_of(const Linear& linear);
/// Of all of them, side by side.
int64_t outputs_of(std::span<const Linear> linears);

/// A float32 copy, which is empty if there is no array.
std::vector<float> floats_of(const std::optional<ArrayView>& array);

/// One row of a table, as float32.
void read_row(const Weight& table, int64_t row, float* out);

}  // namespace packmul::detail::lm
