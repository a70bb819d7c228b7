// What every back end checks before it runs an operation. Shapes and types can be checked
// wherever the data is. What reads the data needs it on the host.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/check.h"
#include "encode/method.h"
#include "packmul/grouped.h"
#include "packmul/ops.h"
#include "tensor/geometry.h"

namespace packmul::detail {

inline std::string_view op_name(Product product) {
  return product == Product::kLinear ? "linear" : "matmul";
}

/// `linear` sums over a weight's last axis, and `matmul` over the one before.
inline int summed_axis(Product product, const Spec& spec) {
  return static_cast<int>(spec.shape.size()) - (product == Product::kLinear ? 1 : 2);
}

inline int summed_axis(const GmmOptions& options) { return options.transpose_rhs ? 2 : 1; }

/// Whether a sum over `axis`, one of the last two, runs along the rows of the held matrices.
inline bool sums_along_groups(const Spec& spec, int axis) {
  return spec.axis.value_or(static_cast<int>(spec.shape.size()) - 1) == axis;
}

/// [rows, depth] by [depth, outputs].
struct Sizes {
  int64_t rows;
  int64_t depth;
  int64_t outputs;
};

/// Someone else's memory, which should hold a resident tensor.
void check_storage(const Geometry& geometry, const void* address, int64_t bytes);

void check_plan(Product product, const Spec& weight, int64_t rows);
Sizes check_product(Product product, const ArrayView& x, const Spec& weight,
                    const MutableArrayView& out, const std::optional<ArrayView>& bias);
void check_dequantize(const Spec& spec, const MutableArrayView& out);
void check_embedding(const ArrayView& ids, const Spec& table, const MutableArrayView& out);

Sizes check_gmm(const ArrayView& lhs, const ArrayView& rhs, const ArrayView& group_sizes,
                const MutableArrayView& out, const GmmOptions& options);
Sizes check_gmm(const ArrayView& lhs, const Spec& rhs, const ArrayView& group_sizes,
                const MutableArrayView& out, const GmmOptions& options);
/// The depth is the number of rows that the groups share.
Sizes check_tgmm(const ArrayView& lhs, const ArrayView& rhs, const ArrayView& group_sizes,
                 const MutableArrayView& out, const TgmmOptions& options);

/// How `gmm` rounds an operand, with one scale for each sum. `option` names it in errors.
Encoding operand_encoding(std::string_view option, const ArrayView& operand,
                          const std::string& format, int axis = -1);

/// `what`, an array that goes with `x` in `fake_quantize`, has its type and shape.
void check_like(const ArrayView& x, std::string_view what, DType dtype, const Shape& shape);
Encoding fake_encoding(const ArrayView& x, std::string_view format, const QuantizeOptions& options);

std::vector<int64_t> read_ids(const ArrayView& ids, const Spec& table);
std::vector<int64_t> read_group_sizes(std::string_view op, const ArrayView& group_sizes,
                                      int64_t rows);

}  // namespace packmul::detail
