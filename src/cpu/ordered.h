// Multiplying by a weight whose columns are held in another order than their own, as under GPTQ's
// act-order. The kernels never know: each section is a plain matrix to them, and it is the
// activations, or the results, that are moved.
#pragma once

#include <span>
#include <vector>

#include "cpu/multiply.h"

namespace packmul::detail::cpu {

/// A product along the groups, which is planned once and then runs without allocating.
class OrderedProduct {
 public:
  /// Working memory.
  struct Operands {
    std::vector<Segment> segments;
    Activations moved;
    Schedule schedule;
  };

  /// `weight` must outlive it, and it can't itself be moved.
  OrderedProduct(const KernelPlan& plan, const Packed& weight)
      : plan_(plan), weight_(weight), held_(weight.held()), product_(plan, held_) {}
  OrderedProduct(const OrderedProduct&) = delete;
  OrderedProduct& operator=(const OrderedProduct&) = delete;

  /// Writes the rows of `out` that `segments` name. `x` is floats. Each matrix's addend is
  /// `addend_step` elements after the last one's.
  void run(const Activations& x, std::span<const Segment> segments, const Output& out,
           int64_t addend_step, Operands& operands) const;

 private:
  void move_rows(const Activations& x, Operands& operands) const;

  KernelPlan plan_;
  const Packed& weight_;
  Packed held_;
  PackedProduct product_;
};

/// In either direction.
void multiply_ordered(const KernelPlan& plan, const Matrix& x, const Packed& weight,
                      std::span<const Segment> segments, const Output& out);

}  // namespace packmul::detail::cpu
