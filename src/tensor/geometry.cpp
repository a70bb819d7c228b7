#include "tensor/geometry.h"

#include <bit>
#include <numeric>
#include <utility>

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
  const auto super_group = static_cast<uint64_t>(spec.scales.super_group);
  if (std::has_single_bit(super_group)) super_shift = std::countr_zero(super_group);

  const auto reserve = [this](int64_t bytes) {
    return std::exchange(nbytes, nbytes + round_up(bytes, kLineBytes));
  };
  reserve(sizeof(Constants));
  table_at = reserve(spec.own_table ? sizeof(Table) : 0);
  nested_table_at = reserve(spec.own_nested_table ? sizeof(Table) : 0);
  using enum Field;
  for (const Field field : {kSuperScales, kSuperOffsets, kScales, kOffsets}) {
    const Numbers numbers = spec.numbers(field);
    Placement& place = fields[static_cast<size_t>(field)];
    place.bits = numbers.bits;
    place.interleaved =
        numbers.bits > 0 && rows_start_groups && !(is_super(field) && spec.is_nested());
    place.bytes = element_count(numbers.shape) * numbers.bits / 8;
    if (place.interleaved) {
      place.per_row = ceil_div(groups_per_row, is_super(field) ? spec.scales.super_group : 1);
      place.row_bytes = round_up(place.per_row * numbers.bits, numbers.bits < 8 ? 32 : 8) / 8;
      place.bytes = all_rows * place.row_bytes;
    }
    place.at = reserve(place.bytes);
  }
  // The codes come after, so a whole vector can be loaded from the scales of a narrow panel.
  codes_at = reserve(code_bytes());
  places_at = reserve(places_bytes());
  if (spec.is_ordered()) {
    Spec sections = spec;
    sections.shape = {all_rows / spec.section_rows, spec.section_rows, columns};
    sections.axis = 2;
    sections.section_rows = 0;
    held = std::make_shared<const Geometry>(std::move(sections));
  }
}

Run Geometry::run(Panel panel, int lane, int64_t column) const {
  const int64_t row = panel.first_row + lane;
  const int64_t size = spec.group_size;
  if (!rows_start_groups) {
    const int64_t group = (row * columns + column) / size;
    return {std::min(columns, (group + 1) * size - row * columns), group, 0};
  }
  const int64_t index = column / size;
  const int64_t group = (row / inner * groups_per_row + index) * inner + row % inner;
  return {std::min(columns, (index + 1) * size), group, index};
}

int Geometry::group_alignment() const {
  const int64_t padded = std::gcd(blocks * kBlock, 64);
  if (rows_start_groups && groups_per_row <= 1) return static_cast<int>(padded);
  const int64_t within_row = std::gcd(padded, spec.group_size);
  return static_cast<int>(rows_start_groups ? within_row : std::gcd(within_row, columns));
}

}  // namespace packmul::detail
