#include "layout/blocks.h"

#include <cstring>

namespace packmul::detail {
namespace {

bool is_one_for_each_matrix(const ArrayView& grid, const Shape& shape) {
  return element_count(grid.shape) == element_count({shape.begin(), shape.end() - 2});
}

}  // namespace

Spec spec_for_grid(const Import& in, const Format& format, const Shape& shape,
                   std::string_view name) {
  if (shape.size() < 2 || shape.size() > 3) {
    fail(in.op, "the weight must have 2 or 3 axes, not shape ", shape);
  }
  const ArrayView& grid = in.get(name);
  const int64_t groups = grid.shape.size() == shape.size() ? grid.shape.back() : 1;
  std::optional<int64_t> size = in.options.group_size;
  if (!size && groups == 1) size = kWholeRow;
  if (!size && groups > 0 && shape.back() > 0 && shape.back() % groups == 0) {
    size = shape.back() / groups;
  }
  Spec spec = make_spec(in.op, format, shape, is_float(grid.dtype) ? grid.dtype : DType::kFloat32,
                        size, -1);
  if (is_float(spec.scale_dtype())) {
    check_float(in.op, concat("'", name, "'"), grid.dtype);
    set_scale_dtype(in.op, spec, grid.dtype);
  }
  return in.recorded_spec(spec);
}

void spread_grid(const Import& in, std::string_view name, const Spec& spec, const Array& into) {
  const ArrayView& grid = in.get(name, into.dtype());
  Shape shape = spec.scale_shape();
  const int64_t rows = shape.rbegin()[1];
  const int64_t groups = shape.back();
  int64_t block = in.options.group_rows.value_or(1);
  if (block < 1) fail(in.op, "group_rows must be positive, not ", block);
  if (groups == 1 && !in.options.group_rows && is_one_for_each_matrix(grid, spec.shape)) {
    block = rows;
  }
  block = std::clamp<int64_t>(block, 1, std::max<int64_t>(rows, 1));
  const int64_t blocks = shape.rbegin()[1] = ceil_div(rows, block);
  // With one group to a row, tools leave out axes of length 1 as they please.
  if (groups != 1 || element_count(grid.shape) != element_count(shape) ||
      (grid.shape.size() == shape.size() && grid.shape.back() != 1)) {
    check_shape(in.op, concat("for blocks of ", block, " by ", spec.group_size, ", '", name, "'"),
                grid.shape, shape);
  }
  const int64_t bytes = groups * size_of(grid.dtype);
  for (int64_t row = 0; row * bytes < into.nbytes(); ++row) {
    const int64_t from = row / rows * blocks + row % rows / block;
    std::memcpy(into.data() + row * bytes, static_cast<const std::byte*>(grid.data) + from * bytes,
                bytes);
  }
}

}  // namespace packmul::detail
