#include "packmul/grouped.h"

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "cpu/decode.h"
#include "cpu/dense.h"
#include "cpu/int8_operand.h"
#include "cpu/multiply.h"
#include "encode/encode.h"
#include "ops/planning.h"
#include "tensor/concatenation.h"

namespace packmul {
namespace {

using detail::operand_encoding;
namespace cpu = detail::cpu;

cpu::Matrix matrix_of(const ArrayView& array) {
  return {array.data, array.dtype, array.shape[0], array.shape[1]};
}

// One segment for each local group.
std::vector<cpu::Segment> local_groups(std::string_view op, const ArrayView& group_sizes,
                                       int64_t rows, int64_t offset, int64_t matrices) {
  const std::vector<int64_t> sizes = detail::read_group_sizes(op, group_sizes, rows);
  std::vector<cpu::Segment> segments;
  for (int64_t group = 0, first = 0; group < offset + matrices; first += sizes[group++]) {
    if (group >= offset) segments.push_back({first, sizes[group], group - offset});
  }
  return segments;
}

// Matrix `index` of `stack`, as [1, outputs, inputs] in `options.rhs_format`.
QuantizedTensor rounded_matrix(const ArrayView& stack, int64_t index, const GmmOptions& options) {
  const int64_t rows = stack.shape[1];
  const int64_t columns = stack.shape[2];
  ArrayView matrix{
      static_cast<const std::byte*>(stack.data) + index * rows * columns * size_of(stack.dtype),
      stack.dtype,
      {1, rows, columns}};
  Array turned;
  if (!options.transpose_rhs) {
    // Rounding along the last axis is several times quicker, even with the copy.
    turned = Array(DType::kFloat32, {1, columns, rows});
    cpu::transpose(cpu::active_kernels(), {matrix.data, stack.dtype, rows, columns},
                   turned.data<float>(), rows);
    matrix = turned.view();
  }
  const auto encoding = operand_encoding("rhs_format", matrix, options.rhs_format);
  try {
    return detail::pack(detail::encode(encoding, matrix));
  } catch (const Error& error) {
    detail::fail("gmm", "in matrix ", index, " of rhs, as [1, outputs, inputs]: ", error.what());
  }
}

QuantizedTensor rounded_matrices(const ArrayView& stack, std::span<const int64_t> indices,
                                 const GmmOptions& options) {
  Shape shape{std::ssize(indices), stack.shape[1], stack.shape[2]};
  if (!options.transpose_rhs) std::swap(shape[1], shape[2]);
  const detail::Spec spec =
      operand_encoding("rhs_format", {stack.data, stack.dtype, shape}, options.rhs_format).spec;
  if (spec.format == &find_format("int8") && element_count(shape) > 0) {
    const cpu::Kernels& kernels = cpu::active_kernels();
    const cpu::Matrix first{stack.data, stack.dtype, stack.shape[1], stack.shape[2]};
    return cpu::round_to_int8(kernels, cpu::dense_operand(kernels, first, options.transpose_rhs),
                              indices, spec);
  }
  detail::Concatenation all(std::ssize(indices));
  for (const int64_t index : indices) all.add(rounded_matrix(stack, index, options).packed());
  return all.finish();
}

// A checked call of gmm, with `lhs` rounded if that was asked for.
class Gmm {
 public:
  Gmm(const ArrayView& lhs, int64_t matrices, const ArrayView& group_sizes,
      const MutableArrayView& out, const GmmOptions& options)
      : options_(options),
        lhs_(matrix_of(lhs)),
        out_{out.data, out.dtype, out.shape[1]},
        segments_(local_groups("gmm", group_sizes, lhs_.rows, options.group_offset, matrices)) {
    if (!options.lhs_format.empty()) {
      rounded_lhs_ = detail::encode(operand_encoding("lhs_format", lhs, options.lhs_format), lhs);
    }
  }

  void run(const cpu::DenseOperand& rhs) {
    const cpu::Activations x = cpu::Activations::floats(kernels_, float_lhs());
    cpu::multiply_dense(kernels_, x, rhs, lhs_.columns, segments_, out_);
    fill_other_rows();
  }

  // Only the matrices that have rows are rounded.
  void round_and_run(const ArrayView& rhs) {
    operand_encoding("rhs_format", rhs, options_.rhs_format);  // for its checks
    std::vector<int64_t> used;
    for (cpu::Segment& segment : segments_) {
      const int64_t index = std::exchange(segment.matrix, segment.rows > 0 ? std::ssize(used) : 0);
      if (segment.rows > 0) used.push_back(index);
    }
    if (used.empty()) {
      fill_other_rows();
    } else {
      run(rounded_matrices(rhs, used, options_), 2);
    }
  }

  void run(const QuantizedTensor& rhs, int summed) {
    if (rhs.axis() == 0) {
      run(cpu::DenseOperand{
          [&](int64_t matrix, int64_t row, int64_t column, int64_t count, float* to) {
            cpu::decode_across(rhs.packed(), matrix, row * rhs.shape()[2] + column, count, to);
          },
          options_.transpose_rhs});
      return;
    }
    const cpu::KernelPlan integer = detail::plan_for(rhs, summed, Precision::kFast);
    const bool integers = rounded_lhs_ && is_integer(*rounded_lhs_->spec.format) &&
                          is_integer(rhs.format()) && integer.precision == Precision::kFast &&
                          !integer.rounds_weights() && !rhs.packed().spec().is_ordered();
    if (integers && has_row_scales(rhs.packed().geometry())) {  // exact, whatever was asked for
      cpu::multiply_integers(integer, *rounded_lhs_, rhs.packed(), segments_, out_);
    } else if (integers && options_.precision == Precision::kFast) {
      const auto x = cpu::Activations::from_codes(*rounded_lhs_, integer.span, /*scaled=*/true);
      cpu::multiply(integer, x, rhs.packed(), segments_, out_);
    } else {
      const cpu::KernelPlan plan = detail::plan_for(rhs, summed, options_.precision);
      detail::multiply(plan, float_lhs(), rhs.packed(), segments_, out_);
    }
    fill_other_rows();
  }

 private:
  static bool is_integer(const Format& format) {
    return format.element == Element::kSigned || format.element == Element::kUnsigned;
  }

  static bool has_row_scales(const detail::Geometry& geometry) {
    return geometry.spec.format->element == Element::kSigned && geometry.rows_start_groups &&
           geometry.groups_per_row == 1;
  }

  cpu::Matrix float_lhs() {
    if (!rounded_lhs_) return lhs_;
    decoded_lhs_ = Array(DType::kFloat32, rounded_lhs_->spec.shape);
    dequantize(detail::pack(*rounded_lhs_), decoded_lhs_.mutable_view());
    return {decoded_lhs_.data(), DType::kFloat32, lhs_.rows, lhs_.columns};
  }

  void fill_other_rows() const {
    const int64_t row_bytes = out_.columns * size_of(out_.dtype);
    const auto fill = [&](int64_t begin, int64_t end) {
      const int64_t bytes = (end - begin) * row_bytes;
      if (bytes == 0) return;
      std::byte* to = static_cast<std::byte*>(out_.data) + begin * row_bytes;
      if (options_.existing_out) {
        std::memcpy(to,
                    static_cast<const std::byte*>(options_.existing_out->data) + begin * row_bytes,
                    bytes);
      } else {
        std::memset(to, 0, bytes);
      }
    };
    fill(0, segments_.empty() ? 0 : segments_.front().first_row);
    fill(segments_.empty() ? 0 : segments_.back().first_row + segments_.back().rows, lhs_.rows);
  }

  const cpu::Kernels& kernels_ = cpu::active_kernels();
  const GmmOptions& options_;
  cpu::Matrix lhs_;
  cpu::Output out_;
  std::vector<cpu::Segment> segments_;
  std::optional<detail::Parts> rounded_lhs_;
  Array decoded_lhs_;
};

}  // namespace

void gmm(const ArrayView& lhs, const ArrayView& rhs, const ArrayView& group_sizes,
         const MutableArrayView& out, const GmmOptions& options) {
  detail::check_gmm(lhs, rhs, group_sizes, out, options);
  Gmm call(lhs, rhs.shape[0], group_sizes, out, options);
  if (options.rhs_format.empty()) {
    call.run(cpu::dense_operand(cpu::active_kernels(),
                                {rhs.data, rhs.dtype, rhs.shape[1], rhs.shape[2]},
                                options.transpose_rhs));
  } else {
    call.round_and_run(rhs);
  }
}

void gmm(const ArrayView& lhs, const QuantizedTensor& rhs, const ArrayView& group_sizes,
         const MutableArrayView& out, const GmmOptions& options) {
  detail::check_gmm(lhs, rhs.packed().spec(), group_sizes, out, options);
  Gmm(lhs, rhs.shape()[0], group_sizes, out, options).run(rhs, detail::summed_axis(options));
}

void tgmm(const ArrayView& lhs, const ArrayView& rhs, const ArrayView& group_sizes,
          const MutableArrayView& out, const TgmmOptions& options) {
  const auto [k, m, n] = detail::check_tgmm(lhs, rhs, group_sizes, out, options);
  const cpu::Matrix left = matrix_of(lhs);
  const auto groups = local_groups("tgmm", group_sizes, m, options.group_offset, out.shape[0]);

  const cpu::Kernels& kernels = cpu::active_kernels();
  const void* existing = options.existing_out ? options.existing_out->data : nullptr;
  cpu::multiply_within_groups(kernels,
                              options.transpose_lhs ? cpu::Activations::transposed(kernels, left)
                                                    : cpu::Activations::floats(kernels, left),
                              k, matrix_of(rhs), groups,
                              {out.data, out.dtype, n, existing, out.dtype, true});
}

}  // namespace packmul
