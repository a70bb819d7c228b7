// Rounding a matrix so that each error is made up for by the values that are rounded after it.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "encode/method.h"

namespace packmul::detail {

/// Trying a scale takes time in proportion to the square of its group's length.
constexpr int64_t kLongestCoupledGroup = 128;
/// Rows that are rounded together, and so can't make up for each other.
constexpr int64_t kStageRows = 64;

/// Checked forms of `InputStatistics` and `OutputStatistics`.
struct ColumnFeedback {
  std::vector<int64_t> order;
  std::vector<float> importance;
  const void* shares;
};

struct RowFeedback {
  std::vector<int64_t> order;
  int64_t block;
  const void* shares = nullptr;  ///< If there are none, rows are independent.
};

/// Whether every row has the same short groups, and the order keeps each of them whole.
bool keeps_groups_whole(const ColumnFeedback& columns, const Spec& spec);

/// Chooses again the codes of one matrix of `parts`, to come close to `target`, or else to its own
/// values in `w`. Under `keeps_groups_whole`, it chooses the scales again too.
void round_with_feedback(const Encoding& encoding, const ArrayView& w, int64_t matrix,
                         const ColumnFeedback& columns, const RowFeedback& rows,
                         const std::optional<ArrayView>& target, Parts& parts);

}  // namespace packmul::detail
