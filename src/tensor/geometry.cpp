#include "tensor/geometry.h"

#include <numeric>
#include <utility>

#include "format/parts.h"

namespace packmul::detail {

Geometry::Geometry(Spec spec_in) : spec(std::move(spec_in)) {
  const Shape& shape = spec.shape;
  const Grouping grouping(spec);
  int64_t all_rows = grouping.outer * grouping.inner;
  inner = grouping.inner;
  columns = grouping.length;
  if (!spec.axis && shape.size() > 1) {
    // Any cut into rows would do. This one suits linear layers, experts and convolutions.
    const auto cut = shape.begin() + (shape.size() == 3 ? 2 : 1);
    all_rows = element_count({shape.begin(), cut});
    columns = element_count({cut, shape.end()});
    rows_start_groups = all_rows <= 1 || columns % spec.group_size == 0;
  }
  if (shape.size() == 3 && spec.axis != 0 && shape[0] > 0) matrices = shape[0];
  rows = all_rows / matrices;
  blocks = ceil_div(columns, kBlock);
  groups_per_row = ceil_div(columns, spec.group_size);
  interleaved_scales = rows_start_groups && spec.scale_type() != ScaleType::kNested;

  const auto reserve = [this](int64_t bytes) {
    return std::exchange(nbytes, nbytes + round_up(bytes, kLineBytes));
  };
  const int64_t scale_bytes = grouping.count() * size_of(spec.scale_dtype);
  reserve(sizeof(Constants));
  table_at = reserve(spec.own_table ? sizeof(Table) : 0);
  nested_table_at = reserve(spec.own_nested_table ? sizeof(Table) : 0);
  nested_scales_at = reserve(spec.nested_scale_count() * size_of(DType::kFloat32));
  scales_at = reserve(scale_bytes);
  offsets_at = reserve(spec.format->has_offset() ? scale_bytes : 0);
  // The codes come last, so a whole vector can be loaded from the scales of a narrow panel.
  codes_at = reserve(all_rows * blocks * spec.format->bits * kQuad);
}

Run Geometry::run(Panel panel, int lane, int64_t column) const {
  const int64_t row = panel.first_row + lane;
  const int64_t size = spec.group_size;
  if (!rows_start_groups) {
    const int64_t group = (row * columns + column) / size;
    return {std::min(columns, (group + 1) * size - row * columns), group, group};
  }
  const int64_t index = column / size;
  const int64_t group = (row / inner * groups_per_row + index) * inner + row % inner;
  const int64_t interleaved = panel.first_row * groups_per_row + index * panel.width + lane;
  return {std::min(columns, (index + 1) * size), group, interleaved_scales ? interleaved : group};
}

int Geometry::group_alignment() const {
  const int64_t padded = std::gcd(blocks * kBlock, 64);
  if (rows_start_groups && groups_per_row <= 1) return static_cast<int>(padded);
  const int64_t within_row = std::gcd(padded, spec.group_size);
  return static_cast<int>(rows_start_groups ? within_row : std::gcd(within_row, columns));
}

}  // namespace packmul::detail
