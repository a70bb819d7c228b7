// Fake quantization: the values that a tensor would decode to, and their gradient.
#pragma once

#include "encode/method.h"

namespace packmul::detail {

/// `out` has the type and shape of `x`.
void simulate(const Encoding& given, const ArrayView& x, void* out);

/// `grad` and `out` have the type and shape of `x`.
void simulate_backward(const Encoding& encoding, const ArrayView& x, const void* grad, Role role,
                       void* out);

}  // namespace packmul::detail
