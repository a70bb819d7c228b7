#include "format/spec.h"

#include <utility>

#include "base/check.h"

namespace packmul::detail {
namespace {

constexpr size_t kMostAxes = 32;
constexpr int64_t kLargestGroup = int64_t{1} << 56;

DType usual_scale_dtype(const Format& format, DType dtype) {
  if (format.has_offset()) return dtype;
  return format.has_nan_scale() ? DType::kUInt8 : DType::kFloat32;
}

int resolve_axis(std::string_view op, int axis, const Shape& shape) {
  const int rank = static_cast<int>(shape.size());
  if (axis < -rank || axis >= rank) fail(op, "axis ", axis, " is out of range for shape ", shape);
  return axis < 0 ? axis + rank : axis;
}

}  // namespace

ScaleType Spec::scale_type() const {
  if (nested_group_size > 0) return ScaleType::kNested;
  switch (scale_dtype) {
    case DType::kFloat32: return ScaleType::kFloat32;
    case DType::kFloat16: return ScaleType::kFloat16;
    case DType::kBFloat16: return ScaleType::kBFloat16;
    default: return format->family == Family::kMx ? ScaleType::kE8M0 : ScaleType::kE4M3;
  }
}

Shape Spec::scale_shape() const {
  if (!axis) return {ceil_div(element_count(shape), group_size)};
  Shape scales = shape;
  scales[*axis] = ceil_div(shape[*axis], group_size);
  return scales;
}

int64_t Spec::nested_scale_count() const {
  return nested_group_size > 0 ? ceil_div(element_count(scale_shape()), nested_group_size) : 0;
}

Spec make_spec(std::string_view op, const Format& format, Shape shape, DType dtype,
               std::optional<int64_t> group_size, std::optional<int> axis) {
  Spec spec{.format = &format,
            .shape = std::move(shape),
            .dtype = dtype,
            .group_size = group_size.value_or(format.default_group_size),
            .axis = std::nullopt,
            .scale_dtype = usual_scale_dtype(format, dtype)};
  if (axis) spec.axis = resolve_axis(op, *axis, spec.shape);
  if (spec.group_size == kWholeRow) {
    spec.group_size =
        std::max<int64_t>(1, spec.axis ? spec.shape[*spec.axis] : element_count(spec.shape));
  }
  validate(op, spec);
  return spec;
}

void validate(std::string_view op, const Spec& spec) {
  const Format& format = *spec.format;
  check_float(op, "the tensor", spec.dtype);
  if (spec.shape.empty() || spec.shape.size() > kMostAxes) {
    fail(op, "the tensor must have 1 to ", kMostAxes, " axes, not ", spec.shape.size());
  }
  element_count(spec.shape);
  if (spec.group_size < 1 || spec.group_size > kLargestGroup) {
    fail(op, "group_size must be positive, or -1 for a whole row, not ", spec.group_size);
  }
  if (spec.nested_group_size < 0 || spec.nested_group_size > kLargestGroup) {
    fail(op, "the nested group size must be positive, not ", spec.nested_group_size);
  }
  const bool nested = spec.nested_group_size > 0;
  if (nested && format.family != Family::kCodebook) {
    fail(op, "double_quant is for nf4, fp4 and dynamic8, not ", format.name);
  }
  if ((spec.own_table && (format.element != Element::kListed || format.bits != 8)) ||
      (spec.own_nested_table && !nested)) {
    fail(op, "only dynamic8 codes and nested scales can have a table of their own");
  }
  const DType expected = nested ? DType::kUInt8 : usual_scale_dtype(format, spec.scale_dtype);
  if (format.has_offset()) check_float(op, "the scales", spec.scale_dtype);
  if (spec.scale_dtype != expected) {
    fail<TypeError>(op, format.name, " scales must be ", expected, ", not ", spec.scale_dtype);
  }
}

Grouping::Grouping(const Spec& spec) : size(spec.group_size) {
  for (int d = 0; d < std::ssize(spec.shape); ++d) {
    const int axis = spec.axis.value_or(d);
    (d < axis ? outer : d == axis ? length : inner) *= spec.shape[d];
  }
  per_line = ceil_div(length, size);
}

}  // namespace packmul::detail
