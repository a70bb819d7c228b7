// Multiplying activations by a packed weight.
#pragma once

#include <span>

#include "cpu/activations.h"
#include "cpu/plan.h"
#include "cpu/schedule.h"
#include "tensor/packed.h"

namespace packmul::detail::cpu {

/// Writes the rows of `out` that `segments` name. `x` is rounded if the plan is `fast`.
void multiply(const KernelPlan& plan, const Activations& x, const Packed& weight,
              std::span<const Segment> segments, const Output& out);

/// `x` in the form that the plan takes.
Activations prepare(const KernelPlan& plan, const Matrix& x);

}  // namespace packmul::detail::cpu
