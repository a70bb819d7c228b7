// Every operation on a GPU, with the meaning it has on the CPU. Arrays are on the queue's device.
// Each checks its arguments, plans a job, tries any kernel that is new, and runs the job.
#pragma once

#include <optional>
#include <string_view>

#include "gpu/decoding.h"
#include "packmul/grouped.h"
#include "packmul/ops.h"
#include "packmul/quantize.h"

namespace packmul::detail::gpu {

/// Checks the arguments of `quantize`, and gives the spec of its result. It reads no data.
Spec spec_of_quantized(const ArrayView& w, std::string_view format, const QuantizeOptions& options);
/// Fills the bytes of a tensor with that spec, and waits for them, to report bad values.
void quantize(Queue& queue, const ArrayView& w, std::string_view format,
              const QuantizeOptions& options, void* bytes);

void fake_quantize(Queue& queue, const ArrayView& x, std::string_view format,
                   const MutableArrayView& out, const QuantizeOptions& options);
/// Only for method "brevitas": any other's gradient is `grad` itself.
void fake_quantize_backward(Queue& queue, const ArrayView& x, const ArrayView& grad,
                            std::string_view format, const MutableArrayView& out,
                            const QuantizeOptions& options, Role role);

void dequantize(Queue& queue, Resident weight, const MutableArrayView& out);
void embedding(Queue& queue, const ArrayView& ids, Resident table, const MutableArrayView& out);

void multiply(Queue& queue, Product product, const ArrayView& x, Resident weight,
              const MutableArrayView& out, const std::optional<ArrayView>& bias);
/// For aligned activations of `dtype`.
Plan plan(Queue& queue, const Geometry& geometry, int64_t rows, DType dtype, Precision precision,
          Product product);

void gmm(Queue& queue, const ArrayView& lhs, const ArrayView& rhs, const ArrayView& group_sizes,
         const MutableArrayView& out, const GmmOptions& options);
void gmm(Queue& queue, const ArrayView& lhs, Resident rhs, const ArrayView& group_sizes,
         const MutableArrayView& out, const GmmOptions& options);
void tgmm(Queue& queue, const ArrayView& lhs, const ArrayView& rhs, const ArrayView& group_sizes,
          const MutableArrayView& out, const TgmmOptions& options);

}  // namespace packmul::detail::gpu
