#pragma once

#include "decoder/weights.h"
#include "packmul/decoder.h"

namespace packmul::detail::lm {

inline constexpr int64_t kLargestHead = 512;

/// After this, no step can read outside the model's arrays.
void check_model(const Model& model);

void check_sampling(const Sampling& sampling);
void check_tokens(std::span<const int32_t> tokens, int64_t vocabulary);

}  // namespace packmul::detail::lm
