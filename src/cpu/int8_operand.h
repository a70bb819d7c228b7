// Training rounds every expert twice in a step, so for int8 that goes from floats straight to the
// resident order, with the bytes that method "aqt" and `pack` would give.
#pragma once

#include <span>

#include "cpu/dense.h"
#include "packmul/tensor.h"

namespace packmul::detail::cpu {

/// Those `matrices` of `operand`. `spec` is int8, as [matrices, outputs, inputs], with a float32
/// scale for each output.
QuantizedTensor round_to_int8(const Kernels& kernels, const DenseOperand& operand,
                              std::span<const int64_t> matrices, const Spec& spec);

}  // namespace packmul::detail::cpu
