#include "layout/exchange.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "layout/bitstream.h"

namespace packmul::detail {

void Export::require_format(bool held, std::string_view held_formats) const {
  if (!held) fail(op, "the layout holds ", held_formats, ", not ", format().name);
}

void Export::require_rank(size_t least, size_t most) const {
  if (spec().shape.size() < least || spec().shape.size() > most) {
    fail(op, "the layout needs ", least, least < most ? " or more" : "", " axes, not shape ",
         spec().shape);
  }
}

void Export::require_group_size(std::initializer_list<int64_t> sizes) const {
  if (std::find(sizes.begin(), sizes.end(), spec().group_size) == sizes.end()) {
    fail(op, "the layout holds ", format().name, " with a group size in ", Shape(sizes), ", not ",
         spec().group_size);
  }
}

void Export::require_multiple(int64_t of, std::string_view unit) const {
  if (spec().shape.back() % of != 0) {
    fail(op, "the layout needs rows that are a multiple of ", unit, " (", of,
         ") long, but the shape is ", spec().shape);
  }
}

void Export::require_row_groups() const {
  if (!spec().axis) {
    require_multiple(spec().group_size, "the group size");
  } else if (*spec().axis + 1 != std::ssize(spec().shape)) {
    fail(op, "the layout needs groups along the last axis, not axis ", *spec().axis, " of shape ",
         spec().shape);
  }
}

void Export::require_whole_groups() const {
  require_row_groups();
  if (spec().shape.back() % spec().group_size != 0) {
    fail(op, "the layout can't hold a short last group: the rows of shape ", spec().shape,
         " are not a multiple of the group size, ", spec().group_size);
  }
}

void Export::require_own_order() const {
  if (spec().is_ordered()) fail(op, "the layout can't hold groups in act-order");
}

Array Export::by_row(const Array& scales) const {
  Shape shape = spec().shape;
  shape.back() = ceil_div(shape.back(), spec().group_size);
  return scales.relabel(scales.dtype(), shape);
}

const ArrayView& Import::get(std::string_view name) const {
  const auto found = tensors.find(name);
  if (found == tensors.end()) fail(op, "the tensor '", name, "' is missing");
  return found->second;
}

const ArrayView& Import::get(std::string_view name, DType dtype) const {
  const ArrayView& tensor = get(name);
  if (tensor.dtype != dtype) {
    fail<TypeError>(op, "'", name, "' must be ", dtype, ", not ", tensor.dtype);
  }
  return tensor;
}

const ArrayView& Import::get(std::string_view name, DType dtype, const Shape& shape) const {
  const ArrayView& tensor = get(name, dtype);
  check_shape(op, concat("'", name, "'"), tensor.shape, shape);
  return tensor;
}

float Import::number(std::string_view name) const {
  const ArrayView& tensor = get(name, DType::kFloat32);
  if (element_count(tensor.shape) != 1) {
    fail(op, "'", name, "' must be one number, not of shape ", tensor.shape);
  }
  const auto value = load<float>(tensor.data);
  if (!std::isfinite(value)) fail(op, "'", name, "' must be finite, not ", value);
  return value;
}

Table Import::table(std::string_view name) const {
  const auto entries = load<Table>(get(name, DType::kFloat32, {256}).data);
  if (!std::all_of(entries.begin(), entries.end(), [](float v) { return std::isfinite(v); })) {
    fail(op, "'", name, "' must be finite");
  }
  return entries;
}

const Format& Import::format(std::string_view usual) const {
  if (!options.format.empty()) return find_format(options.format);
  if (usual.empty()) fail(op, "the layout does not record the format, so give format=");
  return find_format(usual);
}

void Import::require_format(bool held, const Format& format, std::string_view held_formats) const {
  if (!held) fail(op, "the layout holds ", held_formats, ", not ", format.name);
}

Spec Import::row_spec(const Format& format, std::string_view codes, int bits,
                      std::optional<int64_t> groups, DType scale_dtype) const {
  const ArrayView& stream = get(codes);
  if (stream.shape.empty()) fail(op, "'", codes, "' must have an axis");
  Shape shape = stream.shape;
  const int64_t row_bits = element_count({shape.back()}) * 8 * size_of(stream.dtype);
  shape.back() = row_bits / bits;
  if (options.shape) {
    shape = *options.shape;
    if (shape.empty()) fail(op, "shape= must have an axis");
    element_count(shape);
    check_shape(op, concat("for ", format.name, " of shape ", shape, ", '", codes, "'"),
                stream.shape, stream_shape(shape, bits, stream.dtype));
  } else if (row_bits % bits != 0) {
    fail(op, "the rows of '", codes, "', of shape ", stream.shape, ", are not a whole number of ",
         bits, "-bit codes; check format=, or give shape=");
  }

  std::optional<int64_t> group_size = options.group_size;
  const int64_t count = groups.value_or(0);
  if (!group_size && !options.shape && count > 0 && shape.back() > 0 && shape.back() % count == 0) {
    group_size = shape.back() / count;
  }
  const DType dtype = options.dtype.value_or(is_float(scale_dtype) ? scale_dtype : DType::kFloat32);
  Spec spec = make_spec(op, format, shape, dtype, group_size, -1);
  if (format.scales.type == ScaleType::kLikeTensor)
    spec.scales.type = scale_type_of(op, scale_dtype);
  if (scale_dtype != spec.scale_dtype()) {
    fail<TypeError>(op, format.name, " scales must be ", spec.scale_dtype(), ", not ", scale_dtype);
  }
  return spec;
}

Spec Import::recorded_spec(Spec spec) const {
  if (!options.format.empty() && &find_format(options.format) != spec.format) {
    fail(op, "format= is ", options.format, ", but the tensors record ", spec.format->name);
  }
  if (options.shape && *options.shape != spec.shape) {
    fail(op, "shape= is ", *options.shape, ", but the tensors record ", spec.shape);
  }
  const int64_t length = std::max<int64_t>(Grouping(spec).length, 1);
  const auto in_effect = [=](int64_t size) {
    return size == kWholeRow ? length : std::min(size, length);
  };
  if (options.group_size && in_effect(*options.group_size) != in_effect(spec.group_size)) {
    fail(op, "group_size= is ", *options.group_size, ", but the tensors record ", spec.group_size);
  }
  spec.dtype = options.dtype.value_or(spec.dtype);
  validate(op, spec);
  return spec;
}

void Import::copy(std::string_view name, const Array& into) const {
  copy_bytes(into.data(), get(name, into.dtype(), into.shape()).data, into.nbytes());
}

Array scalar_tensor(float value, Shape shape) {
  return Array(ArrayView{&value, DType::kFloat32, std::move(shape)});
}

Array table_tensor(const Table& table) {
  return Array(ArrayView{table.data(), DType::kFloat32, {256}});
}

}  // namespace packmul::detail
