#include "format/spec.h"

#include <bit>
#include <utility>

#include "base/check.h"

namespace packmul::detail {
namespace {

constexpr size_t kMostAxes = 32;
constexpr int64_t kLargestGroup = int64_t{1} << 56;

DType dtype_of(ScaleType type) {
  switch (type) {
    case ScaleType::kFloat32: return DType::kFloat32;
    case ScaleType::kFloat16: return DType::kFloat16;
    case ScaleType::kBFloat16: return DType::kBFloat16;
    default: return DType::kUInt8;
  }
}

bool is_integer(ScaleType type) {
  return type == ScaleType::kUnsigned || type == ScaleType::kSigned;
}

// Whether the kernels have a decoder for it. What users give can't make this false, but a new
// format's declaration could.
bool is_readable(const Spec& spec) {
  const Scales& scales = spec.scales;
  const auto fits_byte = [](int bits) { return bits >= 1 && bits <= 8; };
  const bool has_codes = scales.offset == Offset::kCoded || scales.offset == Offset::kZeroPoint;
  if ((scales.offset != Offset::kNone) != spec.format->has_offset() ||
      (has_codes && !(fits_byte(scales.offset_bits) && spec.axis))) {
    return false;
  }
  if (is_integer(scales.type)) {
    return spec.axis && fits_byte(scales.bits) && scales.super_group > 0 &&
           std::has_single_bit(static_cast<uint64_t>(scales.super_group)) &&
           is_float(dtype_of(scales.super_type)) &&
           (scales.offset == Offset::kNone || scales.offset == Offset::kCoded);
  }
  if (is_float(dtype_of(scales.type))) {
    return scales.super_group == 0 && scales.offset != Offset::kCoded;
  }
  if (scales.super_group == kEachRow) return spec.axis && scales.type == ScaleType::kE4M3;
  return spec.is_nested() || (scales == spec.format->scales && spec.format->has_nan_scale());
}

// Kernels take sixteen rows at a time, all in one order.
void check_sections(std::string_view op, const Spec& spec) {
  const auto rank = std::ssize(spec.shape);
  if (rank < 2 || rank > 3 || spec.axis != rank - 1 || spec.is_nested() ||
      spec.shape.back() > INT32_MAX) {
    fail(op, "only a matrix or a stack, with groups along its rows, can have an order of columns");
  }
  const int64_t rows = spec.shape[rank - 2];
  const int64_t each = spec.section_rows;
  if (each < 1 || rows % each != 0 || (each < rows && each % 16 != 0)) {
    fail(op, "the parts of a matrix that have their own orders of columns must be equal multiples ",
         "of 16 rows, not ", each, " of ", rows);
  }
}

int resolve_axis(std::string_view op, int axis, const Shape& shape) {
  const int rank = static_cast<int>(shape.size());
  if (axis < -rank || axis >= rank) fail(op, "axis ", axis, " is out of range for shape ", shape);
  return axis < 0 ? axis + rank : axis;
}

// It takes no bytes in a file, but its rows are still walked one by one.
void check_empty(std::string_view op, const Shape& shape) {
  constexpr int64_t kMostRows = int64_t{1} << 26;
  Shape others = shape;
  std::erase(others, 0);
  if (element_count(others) > kMostRows) {
    fail(op, "the other lengths of an empty tensor may multiply to 2^26, but its shape is ", shape);
  }
}

}  // namespace

std::optional<ScaleType> type_of(const Scales& scales, Field field) {
  if (field == Field::kScales) return scales.type;
  if (field == Field::kOffsets) {
    if (scales.offset == Offset::kNone) return std::nullopt;
    return scales.offset == Offset::kFloat ? scales.type : ScaleType::kUnsigned;
  }
  const bool present =
      scales.super_group > 0 && (field == Field::kSuperScales || scales.offset == Offset::kCoded);
  return present ? std::optional(scales.super_type) : std::nullopt;
}

ScaleType scale_type_of(std::string_view op, DType dtype) {
  check_float(op, "the scales", dtype);
  if (dtype == DType::kFloat32) return ScaleType::kFloat32;
  return dtype == DType::kFloat16 ? ScaleType::kFloat16 : ScaleType::kBFloat16;
}

void nest(std::string_view op, Spec& spec, int64_t size) {
  if (!spec.format->double_quant) {
    fail(op, "double_quant is for nf4, fp4 and dynamic8, not ", spec.format->name);
  }
  if (size < 1 || size > kLargestGroup) {
    fail(op, "the nested group size must be positive, not ", size);
  }
  spec.scales = *spec.format->double_quant;
  spec.scales.super_group = size;
}

void set_scale_dtype(std::string_view op, Spec& spec, DType dtype) {
  const Family family = spec.format->family;
  if (family != Family::kAffine && family != Family::kInteger && family != Family::kFp8) {
    fail(op, "scale_dtype is for the affine, integer and fp8 formats, not ", spec.format->name);
  }
  spec.scales.type = scale_type_of(op, dtype);
}

void set_zero_points(std::string_view op, Spec& spec) {
  if (spec.format->family != Family::kAffine) {
    fail(op, "zero_point is for the affine formats, not ", spec.format->name);
  }
  spec.scales.offset = Offset::kZeroPoint;
  spec.scales.offset_bits = spec.format->bits;
}

void set_row_scales(std::string_view op, Spec& spec) {
  if (!spec.format->has_tensor_scale()) fail(op, spec.format->name, " has no tensor scale");
  spec.scales.super_group = kEachRow;
}

Shape Spec::places_shape() const {
  if (!is_ordered()) return {0};
  Shape lengths = shape;
  lengths.rbegin()[1] /= section_rows;
  return lengths;
}

DType Spec::scale_dtype() const { return dtype_of(scales.type); }

Shape Spec::scale_shape() const {
  if (!axis) return {ceil_div(element_count(shape), group_size)};
  Shape lengths = shape;
  lengths[*axis] = ceil_div(shape[*axis], group_size);
  return lengths;
}

int stored_bits(const Scales& scales, Field field) {
  const std::optional<ScaleType> type = type_of(scales, field);
  if (!type) return 0;
  if (is_integer(*type)) return field == Field::kScales ? scales.bits : scales.offset_bits;
  return 8 * static_cast<int>(size_of(dtype_of(*type)));
}

Numbers Spec::numbers(Field field) const {
  const std::optional<ScaleType> type = type_of(scales, field);
  if (!type) return {};
  Shape lengths = scale_shape();
  if (is_super(field)) {
    if (is_nested()) lengths = {element_count(lengths)};
    int64_t& length = lengths[is_nested() ? 0 : axis.value_or(0)];
    length = ceil_div(length, scales.super_group);
  }
  return {dtype_of(*type), stored_bits(scales, field), std::move(lengths)};
}

Spec make_spec(std::string_view op, const Format& format, Shape shape, DType dtype,
               std::optional<int64_t> group_size, std::optional<int> axis) {
  Spec spec{.format = &format,
            .shape = std::move(shape),
            .dtype = dtype,
            .group_size = group_size.value_or(format.default_group_size),
            .axis = std::nullopt,
            .scales = format.scales};
  check_float(op, "the tensor", dtype);
  if (spec.scales.type == ScaleType::kLikeTensor) spec.scales.type = scale_type_of(op, dtype);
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
  if (element_count(spec.shape) == 0) check_empty(op, spec.shape);
  if (spec.group_size < 1 || spec.group_size > kLargestGroup) {
    fail(op, "group_size must be positive, or -1 for a whole row, not ", spec.group_size);
  }
  if ((spec.own_table && (format.element != Element::kListed || format.bits != 8)) ||
      (spec.own_nested_table && !spec.is_nested())) {
    fail(op, "only dynamic8 codes and nested scales can have a table of their own");
  }
  if (!spec.axis && (spec.has_coded_scales() || spec.scales.offset == Offset::kZeroPoint)) {
    fail(op, spec.has_coded_scales() ? format.name : "zero_point",
         " needs groups along an axis, not over the flattened tensor");
  }
  if (spec.section_rows != 0) check_sections(op, spec);
  if (!is_readable(spec)) fail(op, "no kernel reads the scales declared for ", format.name);
}

Grouping::Grouping(const Spec& spec) : size(spec.group_size) {
  for (int d = 0; d < std::ssize(spec.shape); ++d) {
    const int axis = spec.axis.value_or(d);
    (d < axis ? outer : d == axis ? length : inner) *= spec.shape[d];
  }
  per_line = ceil_div(length, size);
}

}  // namespace packmul::detail
