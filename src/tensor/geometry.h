// Where each code and scale of a tensor lies in its one resident buffer.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>

#include "format/parts.h"
#include "tensor/plane_traits.h"

namespace packmul::detail {

/// Up to `kLanes` consecutive rows of one matrix.
struct Panel {
  int64_t first_row;  ///< Counted over all the matrices.
  int width;
};

/// Consecutive columns of a row that share a scale.
struct Run {
  int64_t end;     ///< The column after the last.
  int64_t group;   ///< Its index in the tensor's scales.
  int64_t in_row;  ///< And among its row's, if rows start groups.
};

/// Where one `Field` lies.
///
/// Interleaved, a panel's numbers lie together, lane by lane within group by group, ready for a
/// vector load. Those of under 8 bits are first strung into 32-bit words along each row, low bits
/// first, and the words are interleaved. Otherwise they are in the tensor's order.
struct Placement {
  int64_t at = 0;
  int64_t bytes = 0;
  int bits = 0;
  bool interleaved = false;
  int64_t per_row = 0;
  int64_t row_bytes = 0;

  int64_t panel_at(Panel panel) const { return at + panel.first_row * row_bytes; }

  /// A number is known by its index in its row and in the tensor. Only one of them is used.
  uint32_t read(const std::byte* buffer, Panel panel, int lane, int64_t in_row,
                int64_t in_tensor) const {
    if (!interleaved) return load_bits(buffer + at, bits / 8, in_tensor);
    const std::byte* first = buffer + panel_at(panel);
    if (bits >= 8) return load_bits(first, bits / 8, in_row * panel.width + lane);
    const int64_t word = in_row * bits / 32 * panel.width + lane;
    const int64_t shift = in_row * bits % 32;
    uint32_t field = load<uint32_t>(first, word) >> shift;
    if (shift + bits > 32) field |= load<uint32_t>(first, word + panel.width) << (32 - shift);
    return field & ((1U << bits) - 1);
  }
};

/// A tensor is held as matrices whose rows run along its groups: the grouped axis is moved last.
/// There is one matrix, or one for each leading index of a 3-D tensor, such as a stack of experts.
struct Geometry {
  explicit Geometry(Spec spec);

  int64_t panels_per_matrix() const { return ceil_div(rows, kLanes); }

  Panel panel(int64_t matrix, int64_t index) const {
    const int64_t row = index * kLanes;
    return {matrix * rows + row, static_cast<int>(std::min<int64_t>(kLanes, rows - row))};
  }

  /// The byte offset of one block of a panel.
  int64_t block_offset(Panel panel, int64_t block) const {
    return codes_at + (panel.first_row * blocks + block * panel.width) * spec.format->bits * kQuad;
  }

  int64_t code_bytes() const { return matrices * rows * blocks * spec.format->bits * kQuad; }

  int64_t places_bytes() const { return element_count(spec.places_shape()) * 4; }
  int64_t sections_per_matrix() const { return spec.is_ordered() ? rows / spec.section_rows : 1; }

  /// Where `count` columns of a row, from `column`, lie in the tensor.
  Slice elements(int64_t row, int64_t column, int64_t count) const {
    return {(row / inner * columns + column) * inner + row % inner, count, inner};
  }

  /// The run that holds `column` of a panel's row `lane`.
  Run run(Panel panel, int lane, int64_t column) const;

  const Placement& operator[](Field field) const { return fields[static_cast<size_t>(field)]; }

  /// The index of a run's super-group, in its row or, if scales are nested, in the tensor.
  int64_t super_group_of(const Run& run) const {
    const int64_t group = spec.is_nested() ? run.group : run.in_row;
    return super_shift >= 0 ? group >> super_shift : group / spec.scales.super_group;
  }

  /// The largest power of two, up to 64, that every group starts on a multiple of.
  int group_alignment() const;

  Spec spec;
  int64_t matrices = 1;
  int64_t rows = 1;  ///< Of each matrix.
  int64_t columns = 1;
  int64_t blocks = 1;  ///< In each row.
  int64_t inner = 1;   ///< The distance in the tensor between neighbours in a row.
  int64_t groups_per_row = 1;
  /// False if groups run over the flattened tensor and some start in the middle of a row. Then
  /// nothing is interleaved. Nested super scales never are.
  bool rows_start_groups = true;
  /// The base-2 logarithm of the super-group, or -1 if that is not a whole number.
  int super_shift = -1;

  // Byte offsets into the buffer, which starts with the `Constants`.
  int64_t table_at = 0;
  int64_t nested_table_at = 0;
  std::array<Placement, kFields.size()> fields;
  int64_t codes_at = 0;
  int64_t places_at = 0;
  int64_t nbytes = 0;

  /// If the tensor is ordered: its bytes as they are held, which is as a stack of its sections.
  std::shared_ptr<const Geometry> held;
};

}  // namespace packmul::detail
