#include "gpu/products.h"

#include "ops/checks.h"
#include "ops/gpu/operations.h"
#include "ops/gpu/trial.h"

namespace packmul::detail::gpu {
namespace {

Route route_for(Queue& queue, const Geometry& geometry, Product product, int64_t rows, DType dtype,
                bool aligned) {
  const Spec& spec = geometry.spec;
  Problem problem{.backend = &queue.backend(),
                  .processor = queue.processor(),
                  .geometry = &geometry,
                  .along = sums_along_groups(spec, summed_axis(product, spec)),
                  .dtype = dtype,
                  .aligned = aligned,
                  .rows = rows,
                  .grouped = spec.shape.size() == 3,
                  .has_dense_product = queue.backend().may_have_dense_product};
  const Route route = choose_route(problem, forced_route());
  // The vendor's library is large, so it is looked for only when it is wanted.
  if (route.kind != Kind::kDense || queue.has_dense_product()) return route;
  problem.has_dense_product = false;
  return choose_route(problem, forced_route());
}

}  // namespace

void multiply(Queue& queue, Product product, const ArrayView& x, Resident weight,
              const MutableArrayView& out, const std::optional<ArrayView>& bias) {
  const std::string_view op = op_name(product);
  const Sizes sizes = check_product(product, x, weight.spec(), out, bias);
  check_address(op, weight);
  check_addresses(op, {x, bias, readable(out)});
  const int summed = summed_axis(product, weight.spec());
  const bool along = sums_along_groups(weight.spec(), summed);
  Route route =
      route_for(queue, *weight.geometry, product, sizes.rows, x.dtype, is_aligned(x.data));
  Job job(queue);
  add_product(job,
              {{x.data, x.dtype, {sizes.rows, sizes.depth}},
               weight,
               along,
               bias,
               {out.data, out.dtype, {sizes.rows, sizes.outputs}}},
              route);

  const CodePath path =
      code_path(op, x.dtype, out.dtype, bias.has_value(), arrangement_of(*weight.geometry));
  run_once_tried(path, job, [&](Trial& trial) {
    const auto small = trial.weight(*weight.geometry, route);
    const int64_t rows = route.rows > 0 ? route.rows + 1 : kTile - 5;
    const int64_t outputs = small.host.shape()[1 - summed];
    const auto input = trial.floats(x.dtype, {rows, small.host.shape()[summed]});
    const auto added = trial.floats(bias ? bias->dtype : x.dtype, {outputs});
    const auto result =
        trial.output(out.dtype, {rows, outputs}, product_tolerance({x.dtype, out.dtype}));
    if (product == Product::kLinear) {
      linear(input.host.view(), small.host, result.expected,
             bias ? std::optional(added.host.view()) : std::nullopt);
    } else {
      matmul(input.host.view(), small.host, result.expected);
    }
    route.slices = std::min(route.slices, 2);
    route.height = rows / 2 + 1;
    route.panel = round_up(outputs / 2, kLanes);
    add_product(trial.job,
                {input.device, small.device, along,
                 bias ? std::optional(added.device) : std::nullopt, result.actual},
                route);
  });
}

Plan plan(Queue& queue, const Geometry& geometry, int64_t rows, DType dtype, Precision precision,
          Product product) {
  check_plan(product, geometry.spec, rows);
  check_float("plan", "dtype", dtype);
  Route route = route_for(queue, geometry, product, rows, dtype, true);
  if (geometry.spec.shape.size() == 3 && geometry.spec.axis == 0) {
    route = {.note = "groups that run across matrices are decoded whole first"};
  } else if (route.note.empty() && precision == Precision::kFast) {
    route.note = "GPU kernels keep activations in float";
  }
  return {std::string(queue.backend().name), std::string(kind_name(route.kind)), Precision::kExact,
          std::string(route.note)};
}

}  // namespace packmul::detail::gpu
