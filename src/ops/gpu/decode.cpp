#include "ops/checks.h"
#include "ops/gpu/operations.h"
#include "ops/gpu/trial.h"

namespace packmul::detail::gpu {
namespace {

// Metal may fuse a product with a sum, which moves a last place.
float decoding_tolerance(const Queue& queue, DType dtype) {
  return queue.backend().rounds_like_cpu ? 0 : product_tolerance({dtype}) / 2;
}

}  // namespace

void dequantize(Queue& queue, Resident weight, const MutableArrayView& out) {
  check_dequantize(weight.spec(), out);
  check_address("dequantize", weight);
  check_addresses("dequantize", {readable(out)});
  Job job(queue);
  add_dequantize(job, weight, out);
  run_once_tried(
      code_path("dequantize", out.dtype, arrangement_of(*weight.geometry)), job, [&](Trial& trial) {
        const auto small = trial.weight(*weight.geometry);
        const auto result =
            trial.output(out.dtype, small.host.shape(), decoding_tolerance(queue, out.dtype));
        packmul::dequantize(small.host, result.expected);
        add_dequantize(trial.job, small.device, result.actual);
      });
}

void embedding(Queue& queue, const ArrayView& ids, Resident table, const MutableArrayView& out) {
  check_embedding(ids, table.spec(), out);
  check_address("embedding", table);
  check_addresses("embedding", {ids, readable(out)});
  if (queue.fault_word() == nullptr) read_ids(download(queue, ids).view(), table.spec());
  Job job(queue);
  add_embedding(job, ids, table, out);
  run_once_tried(code_path("embedding", ids.dtype, out.dtype, arrangement_of(*table.geometry)), job,
                 [&](Trial& trial) {
                   const auto small = trial.weight(*table.geometry);
                   const auto some = trial.integers(ids.dtype, {kTrialRows - 1, 0, 21});
                   const auto result = trial.output(out.dtype, {3, small.host.shape()[1]},
                                                    decoding_tolerance(queue, out.dtype));
                   packmul::embedding(some.host.view(), small.host, result.expected);
                   add_embedding(trial.job, some.device, small.device, result.actual);
                 });
}

}  // namespace packmul::detail::gpu
