#include <array>

#include "cpu/multiply.h"
#include "ops/planning.h"
#include "packmul/ops.h"

namespace packmul {
namespace {

namespace cpu = detail::cpu;

cpu::KernelPlan plan_for(Product product, const QuantizedTensor& q, Precision precision) {
  return detail::plan_for(q, detail::summed_axis(product, q.packed().spec()), precision);
}

void run(Product product, const ArrayView& x, const QuantizedTensor& q, const MutableArrayView& out,
         const std::optional<ArrayView>& bias, Precision precision) {
  const detail::Sizes sizes = detail::check_product(product, x, q.packed().spec(), out, bias);
  const cpu::KernelPlan plan = plan_for(product, q, precision);
  cpu::Output output{out.data, out.dtype, sizes.outputs};
  if (bias) {
    output.addend = bias->data;
    output.addend_dtype = bias->dtype;
  }
  detail::multiply(plan, {x.data, x.dtype, sizes.rows, sizes.depth}, q.packed(),
                   std::array{cpu::Segment{0, sizes.rows, 0}}, output);
}

}  // namespace

void linear(const ArrayView& x, const QuantizedTensor& q, const MutableArrayView& out,
            const std::optional<ArrayView>& bias, Precision precision) {
  run(Product::kLinear, x, q, out, bias, precision);
}

void matmul(const ArrayView& x, const QuantizedTensor& q, const MutableArrayView& out,
            Precision precision) {
  run(Product::kMatmul, x, q, out, std::nullopt, precision);
}

Plan plan(const QuantizedTensor& q, int64_t rows, Precision precision, Product product) {
  detail::check_plan(product, q.packed().spec(), rows);
  if (q.shape().size() == 3 && q.axis() == 0) {
    return {std::string(cpu::active_kernels().isa), "float_tile", Precision::kExact,
            "groups that run across matrices are decoded an element at a time"};
  }
  return cpu::describe(plan_for(product, q, precision), rows);
}

}  // namespace packmul
