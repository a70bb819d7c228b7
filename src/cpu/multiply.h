// Multiplying activations by a packed weight.
#pragma once

#include <span>

#include "cpu/activations.h"
#include "cpu/panel_reader.h"
#include "cpu/plan.h"
#include "cpu/schedule.h"
#include "tensor/packed.h"

namespace packmul::detail::cpu {

/// A product that is planned once, and whose tasks run on the caller's threads without allocating.
class PackedProduct {
 public:
  /// `weight` must outlive it.
  PackedProduct(const KernelPlan& plan, const Packed& weight) : reader_(weight, plan) {}

  void cut(std::span<const Segment> segments, Schedule& schedule) const;
  void accumulate(const Activations& x, const Task& task, Scratch& scratch) const;

 private:
  PanelReader reader_;
};

/// Writes the rows of `out` that `segments` name. `x` is rounded if the plan is `fast`.
void multiply(const KernelPlan& plan, const Activations& x, const Packed& weight,
              std::span<const Segment> segments, const Output& out);

/// The same for signed integers with one scale for each row, on both sides, by a `fast` plan.
/// The kernels add a bias to the weights and take it out of the sums, which cancels exactly only
/// between integers. So here the scales come last.
void multiply_integers(const KernelPlan& plan, const Parts& x, const Packed& weight,
                       std::span<const Segment> segments, const Output& out);

/// `x` in the form that the plan takes.
Activations prepare(const KernelPlan& plan, const Matrix& x);

}  // namespace packmul::detail::cpu
