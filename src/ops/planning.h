#pragma once

#include "cpu/ordered.h"
#include "ops/checks.h"
#include "tensor/packed.h"

namespace packmul::detail {

/// The plan for a product that sums over one of the last two axes of `q`.
inline cpu::KernelPlan plan_for(const QuantizedTensor& q, int summed_axis, Precision precision) {
  const bool along = sums_along_groups(q.packed().spec(), summed_axis);
  return cpu::choose_plan(cpu::active_kernels(), q.packed().geometry(),
                          along ? cpu::Direction::kAlongGroups : cpu::Direction::kAcrossGroups,
                          precision);
}

inline void multiply(const cpu::KernelPlan& plan, const cpu::Matrix& x, const Packed& weight,
                     std::span<const cpu::Segment> segments, const cpu::Output& out) {
  if (weight.spec().is_ordered()) {
    cpu::multiply_ordered(plan, x, weight, segments, out);
  } else {
    cpu::multiply(plan, cpu::prepare(plan, x), weight, segments, out);
  }
}

}  // namespace packmul::detail
