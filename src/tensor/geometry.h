// Where each code and scale of a tensor lies in its one resident buffer.
#pragma once

#include <algorithm>
#include <cstdint>

#include "format/spec.h"
#include "tensor/panel.h"

namespace packmul::detail {

/// Up to `kLanes` consecutive rows of one matrix.
struct Panel {
  int64_t first_row;  ///< Counted over all the matrices.
  int width;
};

/// Consecutive columns of a row that share a scale.
struct Run {
  int64_t end;       ///< The column after the last.
  int64_t group;     ///< Its index in the tensor's scales.
  int64_t position;  ///< Its index in the stored scales and offsets.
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

  /// Where `count` columns of a row, from `column`, lie in the tensor.
  Slice elements(int64_t row, int64_t column, int64_t count) const {
    return {(row / inner * columns + column) * inner + row % inner, count, inner};
  }

  /// The run that holds `column` of a panel's row `lane`.
  Run run(Panel panel, int lane, int64_t column) const;

  /// The largest power of two, up to 64, that every group starts on a multiple of.
  int group_alignment() const;

  Spec spec;
  int64_t matrices = 1;
  int64_t rows = 1;  ///< Of each matrix.
  int64_t columns = 1;
  int64_t blocks = 1;  ///< In each row.
  int64_t inner = 1;   ///< The distance in the tensor between neighbours in a row.
  int64_t groups_per_row = 1;
  /// False if groups run over the flattened tensor and some start in the middle of a row.
  bool rows_start_groups = true;
  /// If so, a panel's scales lie together, lane by lane within group by group, ready for a vector
  /// load. Nested scales and groups that straddle rows stay in the tensor's order.
  bool interleaved_scales = true;

  // Byte offsets into the buffer, which starts with the `Constants`.
  int64_t table_at = 0;
  int64_t nested_table_at = 0;
  int64_t nested_scales_at = 0;
  int64_t scales_at = 0;
  int64_t offsets_at = 0;
  int64_t codes_at = 0;
  int64_t nbytes = 0;
};

}  // namespace packmul::detail
