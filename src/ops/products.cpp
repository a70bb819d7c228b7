#include <array>

#include "base/check.h"
#include "cpu/multiply.h"
#include "ops/planning.h"
#include "packmul/ops.h"

namespace packmul {
namespace {

using detail::fail;
namespace cpu = detail::cpu;

std::string_view name_of(Product product) {
  return product == Product::kLinear ? "linear" : "matmul";
}

// `linear` sums over a weight's axis 1 and `matmul` over its axis 0.
int summed_axis(Product product) { return product == Product::kLinear ? 1 : 0; }

cpu::KernelPlan plan_for(Product product, const QuantizedTensor& q, Precision precision) {
  if (q.shape().size() != 2) {
    fail(name_of(product), "the weight must have 2 axes, not shape ", q.shape());
  }
  return detail::plan_for(q, summed_axis(product), precision);
}

void run(Product product, const ArrayView& x, const QuantizedTensor& q, const MutableArrayView& out,
         const std::optional<ArrayView>& bias, Precision precision) {
  const std::string_view op = name_of(product);
  const cpu::KernelPlan plan = plan_for(product, q, precision);
  const int64_t inputs = q.shape()[summed_axis(product)];
  const int64_t outputs = q.shape()[1 - summed_axis(product)];
  detail::check_float(op, "x", x.dtype);
  if (x.shape.empty() || x.shape.back() != inputs) {
    fail(op, "the last axis of x must be ", inputs, " for a weight of shape ", q.shape(),
         ", but x has shape ", x.shape);
  }
  Shape shape(x.shape.begin(), x.shape.end() - 1);
  const int64_t rows = element_count(shape);
  shape.push_back(outputs);
  detail::check_float(op, "out", out.dtype);
  detail::check_shape(op, "out", out.shape, shape);
  cpu::Output output{out.data, out.dtype, outputs};
  if (bias) {
    detail::check_float(op, "bias", bias->dtype);
    detail::check_shape(op, "bias", bias->shape, {outputs});
    output.addend = bias->data;
    output.addend_dtype = bias->dtype;
  }
  cpu::multiply(plan, cpu::prepare(plan, {x.data, x.dtype, rows, inputs}), q.packed(),
                std::array{cpu::Segment{0, rows, 0}}, output);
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
  if (rows < 0) fail("plan", "rows must not be negative, but is ", rows);
  if (q.shape().size() != 3) return cpu::describe(plan_for(product, q, precision), rows);
  if (q.axis() == 0) {
    return {std::string(cpu::active_kernels().isa), "float_tile", Precision::kExact,
            "groups that run across matrices are decoded an element at a time"};
  }
  return cpu::describe(detail::plan_for(q, 1 + summed_axis(product), precision), rows);
}

}  // namespace packmul
