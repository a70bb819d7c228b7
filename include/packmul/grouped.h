// Grouped matrix products, for mixture-of-experts layers, with the meaning they have in Megablox.
//
// `group_sizes` (int32 or int64) cuts rows into consecutive groups. A size may be zero, and the
// sum may be less than the number of rows. A caller may hold only some of the matrices: matrix j
// belongs to group `group_offset + j`, and the rows of those groups are called local.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "packmul/array.h"
#include "packmul/ops.h"
#include "packmul/tensor.h"

namespace packmul {

struct GmmOptions {
  /// `rhs` is [matrices, n, k] instead of [matrices, k, n].
  bool transpose_rhs = false;
  int64_t group_offset = 0;
  /// Where the rows that are not local come from. Without it they are zero.
  std::optional<ArrayView> existing_out = std::nullopt;
  /// An integer or FP8 format to round an operand to first, with one scale for each sum: a row of
  /// `lhs`, or a column of one matrix. Integers follow method "aqt", and FP8 "absmax".
  std::string lhs_format = {};
  std::string rhs_format = {};
  Precision precision = Precision::kExact;
};

/// `out[r] = lhs[r] @ rhs[g - group_offset]` for each local row r, of group g. `lhs` is [m, k].
void gmm(const ArrayView& lhs, const ArrayView& rhs, const ArrayView& group_sizes,
         const MutableArrayView& out, const GmmOptions& options = {});
void gmm(const ArrayView& lhs, const QuantizedTensor& rhs, const ArrayView& group_sizes,
         const MutableArrayView& out, const GmmOptions& options = {});

struct TgmmOptions {
  /// `lhs` is [m, k] instead of [k, m].
  bool transpose_lhs = false;
  int64_t group_offset = 0;
  /// Added to the result.
  std::optional<ArrayView> existing_out = std::nullopt;
};

/// `out[j] = lhs[:, rows] @ rhs[rows]` over the rows of group `group_offset + j`.
/// `rhs` is [m, n], and `out` is [local groups, k, n].
void tgmm(const ArrayView& lhs, const ArrayView& rhs, const ArrayView& group_sizes,
          const MutableArrayView& out, const TgmmOptions& options = {});

}  // namespace packmul
