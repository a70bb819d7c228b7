#include "ops/checks.h"

namespace packmul::detail {
namespace {

void check_rank(std::string_view op, std::string_view what, const Shape& shape, size_t rank) {
  if (shape.size() != rank) fail(op, what, " must have ", rank, " axes, not shape ", shape);
}

void check_floats(std::string_view op, std::string_view what, const ArrayView& matrix) {
  check_float(op, what, matrix.dtype);
  check_rank(op, what, matrix.shape, 2);
}

void check_result(std::string_view op, const MutableArrayView& out,
                  const std::optional<ArrayView>& existing, const Shape& shape) {
  check_float(op, "the result", out.dtype);
  check_shape(op, "out", out.shape, shape);
  if (!existing) return;
  check_shape(op, "existing_out", existing->shape, shape);
  if (existing->dtype != out.dtype) {
    fail<TypeError>(op, "existing_out must be ", out.dtype, " like the result, not ",
                    existing->dtype);
  }
}

void check_groups(std::string_view op, const ArrayView& sizes, int64_t offset, int64_t matrices) {
  if (sizes.shape.size() != 1) fail(op, "group_sizes must have one axis, not shape ", sizes.shape);
  check_integer(op, "group_sizes", sizes.dtype);
  if (offset < 0 || offset > sizes.shape[0] - matrices) {
    fail(op, matrices, " local groups from group_offset ", offset, " don't fit in the ",
         sizes.shape[0], " of group_sizes");
  }
}

Sizes check_gmm(const ArrayView& lhs, const Shape& rhs, const ArrayView& group_sizes,
                const MutableArrayView& out, const GmmOptions& options) {
  const int summed = summed_axis(options);
  check_floats("gmm", "lhs", lhs);
  check_rank("gmm", "rhs", rhs, 3);
  if (rhs[summed] != lhs.shape[1]) {
    fail("gmm", "lhs has shape ", lhs.shape, ", so axis ", summed, " of rhs must be ", lhs.shape[1],
         ", but rhs has shape ", rhs, "; see transpose_rhs");
  }
  const Sizes sizes{lhs.shape[0], lhs.shape[1], rhs[3 - summed]};
  check_result("gmm", out, options.existing_out, {sizes.rows, sizes.outputs});
  check_groups("gmm", group_sizes, options.group_offset, rhs[0]);
  return sizes;
}

}  // namespace

void check_storage(const Geometry& geometry, const void* address, int64_t bytes) {
  if (bytes != geometry.nbytes || reinterpret_cast<uintptr_t>(address) % alignof(float) != 0) {
    fail("packmul", "a packed weight of shape ", geometry.spec.shape, " is ", geometry.nbytes,
         " aligned bytes, but its storage has ", bytes);
  }
}

void check_plan(Product product, const Spec& weight, int64_t rows) {
  if (rows < 0) fail("plan", "rows must not be negative, but is ", rows);
  if (weight.shape.size() != 3) check_rank(op_name(product), "the weight", weight.shape, 2);
}

Sizes check_product(Product product, const ArrayView& x, const Spec& weight,
                    const MutableArrayView& out, const std::optional<ArrayView>& bias) {
  const std::string_view op = op_name(product);
  check_rank(op, "the weight", weight.shape, 2);
  const int64_t inputs = weight.shape[summed_axis(product, weight)];
  const int64_t outputs = weight.shape[1 - summed_axis(product, weight)];
  check_float(op, "x", x.dtype);
  if (x.shape.empty() || x.shape.back() != inputs) {
    fail(op, "the last axis of x must be ", inputs, " for a weight of shape ", weight.shape,
         ", but x has shape ", x.shape);
  }
  Shape shape = x.shape;
  shape.back() = 1;
  const int64_t rows = element_count(shape);
  shape.back() = outputs;
  check_float(op, "out", out.dtype);
  check_shape(op, "out", out.shape, shape);
  if (bias) {
    check_float(op, "bias", bias->dtype);
    check_shape(op, "bias", bias->shape, {outputs});
  }
  return {rows, inputs, outputs};
}

void check_dequantize(const Spec& spec, const MutableArrayView& out) {
  check_result("dequantize", out, std::nullopt, spec.shape);
}

void check_embedding(const ArrayView& ids, const Spec& table, const MutableArrayView& out) {
  check_rank("embedding", "the table", table.shape, 2);
  check_integer("embedding", "ids", ids.dtype);
  Shape expected = ids.shape;
  expected.push_back(table.shape[1]);
  check_result("embedding", out, std::nullopt, expected);
}

Sizes check_gmm(const ArrayView& lhs, const ArrayView& rhs, const ArrayView& group_sizes,
                const MutableArrayView& out, const GmmOptions& options) {
  check_float("gmm", "rhs", rhs.dtype);
  return check_gmm(lhs, rhs.shape, group_sizes, out, options);
}

Sizes check_gmm(const ArrayView& lhs, const Spec& rhs, const ArrayView& group_sizes,
                const MutableArrayView& out, const GmmOptions& options) {
  if (!options.rhs_format.empty() && &find_format(options.rhs_format) != rhs.format) {
    fail("gmm", "rhs_format is ", options.rhs_format, ", but rhs is already ", rhs.format->name);
  }
  return check_gmm(lhs, rhs.shape, group_sizes, out, options);
}

Sizes check_tgmm(const ArrayView& lhs, const ArrayView& rhs, const ArrayView& group_sizes,
                 const MutableArrayView& out, const TgmmOptions& options) {
  check_floats("tgmm", "lhs", lhs);
  check_floats("tgmm", "rhs", rhs);
  const int64_t k = lhs.shape[options.transpose_lhs ? 1 : 0];
  const int64_t m = lhs.shape[options.transpose_lhs ? 0 : 1];
  if (m != rhs.shape[0]) {
    fail("tgmm", "lhs must be [k, m] and rhs [m, n], but they are ", Shape{k, m}, " and ",
         rhs.shape);
  }
  check_rank("tgmm", "out", out.shape, 3);
  check_result("tgmm", out, options.existing_out, {out.shape[0], k, rhs.shape[1]});
  check_groups("tgmm", group_sizes, options.group_offset, out.shape[0]);
  return {k, m, rhs.shape[1]};
}

Encoding operand_encoding(std::string_view option, const ArrayView& operand,
                          const std::string& format, int axis) {
  const Format& found = find_format(format);
  if (found.family != Family::kInteger && found.family != Family::kFp8) {
    fail("gmm", option, " must be int2 to int8, fp8_e4m3 or fp8_e5m2, not ", found.name);
  }
  const char* method = found.family == Family::kInteger ? "aqt" : "absmax";
  Encoding encoding = make_encoding("gmm", operand, format,
                                    {.group_size = kWholeRow, .axis = axis, .method = method});
  encoding.allows_nan = true;  // as in a float product, it reaches the sums that it is part of
  return encoding;
}

void check_like(const ArrayView& x, std::string_view what, DType dtype, const Shape& shape) {
  if (dtype != x.dtype) {
    fail<TypeError>("fake_quantize", what, " must be ", x.dtype, " like x, not ", dtype);
  }
  check_shape("fake_quantize", what, shape, x.shape);
}

Encoding fake_encoding(const ArrayView& x, std::string_view format,
                       const QuantizeOptions& options) {
  if (options.double_quant) fail("fake_quantize", "double_quant can't be simulated");
  return make_encoding("fake_quantize", x, format, options);
}

std::vector<int64_t> read_ids(const ArrayView& ids, const Spec& table) {
  std::vector<int64_t> rows = read_integers("embedding", "ids", ids);
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    if (rows[i] < 0 || rows[i] >= table.shape[0]) {
      fail("embedding", "id ", rows[i], " at index ", unravel(i, ids.shape),
           " is outside the table of ", table.shape[0], " rows");
    }
  }
  return rows;
}

std::vector<int64_t> read_group_sizes(std::string_view op, const ArrayView& group_sizes,
                                      int64_t rows) {
  std::vector<int64_t> sizes = read_integers(op, "group_sizes", group_sizes);
  int64_t first = 0;
  for (int64_t group = 0; group < std::ssize(sizes); first += sizes[group++]) {
    if (sizes[group] < 0) fail(op, "group ", group, " has the negative size ", sizes[group]);
    if (sizes[group] > rows - first) {
      fail(op, "group_sizes must sum to at most the ", rows, " rows, but group ", group, " has ",
           sizes[group], " from row ", first);
    }
  }
  return sizes;
}

}  // namespace packmul::detail
