// Brevitas's quantizers: MX float and MX integer for the MX formats, `shifted` for the affine
// ones and `float_scale` for the integer ones. It only simulates, so its scales need no code.
#pragma once

#include "encode/method.h"

namespace packmul::detail {

/// Like `encode_brevitas`, but an MX scale stays as Brevitas has it, even if E8M0 can't hold it.
Encoder simulate_brevitas;

Backward brevitas_backward;

}  // namespace packmul::detail
