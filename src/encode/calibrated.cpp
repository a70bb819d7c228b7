#include "encode/calibrated.h"

#include <cmath>
#include <numeric>
#include <vector>

#include "encode/elements.h"
#include "encode/encode.h"
#include "encode/feedback.h"
#include "encode/groups.h"

namespace packmul::detail {
namespace {

constexpr std::string_view kOp = "calibrate";

void check_floats(std::string_view name, const ArrayView& given, const Shape& shape) {
  check_shape(kOp, name, given.shape, shape);
  if (given.dtype != DType::kFloat32) {
    fail<TypeError>(kOp, name, " must be float32, not ", given.dtype);
  }
}

std::vector<int64_t> checked_order(const ArrayView& given, int64_t count) {
  check_shape(kOp, "order", given.shape, {count});
  std::vector<int64_t> order = read_integers(kOp, "order", given);
  std::vector<bool> seen(count);
  for (const int64_t index : order) {
    if (index < 0 || index >= count || seen[index]) {
      fail(kOp, "order must hold each of ", count, " indices once, but has a stray ", index);
    }
    seen[index] = true;
  }
  return order;
}

ColumnFeedback checked(const InputStatistics& given, int64_t columns) {
  check_floats("feedback", given.feedback, {columns, columns});
  check_floats("importance", given.importance, {columns});
  std::vector<float> importance(columns);
  read_floats(given.importance.data, DType::kFloat32, {0, columns}, importance.data());
  for (const float value : importance) {
    if (!(value > 0) || std::isinf(value)) fail(kOp, "importance must be positive, not ", value);
  }
  return {checked_order(given.order, columns), std::move(importance), given.feedback.data};
}

RowFeedback checked(const std::optional<OutputStatistics>& given, int64_t rows) {
  if (!given) {
    std::vector<int64_t> order(rows);
    std::iota(order.begin(), order.end(), 0);
    return {std::move(order), rows};
  }
  const int64_t block = given->shares.shape.empty() ? 0 : given->shares.shape.back();
  check_floats("shares", given->shares, {rows, std::max<int64_t>(block, 1)});
  return {checked_order(given->order, rows), block, given->shares.data};
}

}  // namespace

Parts encode_calibrated(const Encoding& encoding, const ArrayView& w, bool double_quant,
                        const StatisticsSource& statistics) {
  const Spec& spec = encoding.spec;
  const auto rank = std::ssize(w.shape);
  Refine* refine = encoding.method->refine;
  if (refine == nullptr) fail(kOp, "the method must be 'search'");
  if (rank < 2 || rank > 3) fail(kOp, "w must have 2 or 3 axes, not shape ", w.shape);
  if (spec.axis.value_or(rank - 1) != rank - 1) {
    fail(kOp, "groups must run along the inputs, not along axis ", spec.axis.value_or(0));
  }
  const int64_t rows = w.shape[rank - 2];
  const int64_t columns = w.shape[rank - 1];
  const Grouping grouping(spec);
  // A group that straddles two matrices goes with the first.
  const auto first_group = [&](int64_t matrix) {
    return spec.axis ? matrix * rows * grouping.per_line
                     : ceil_div(matrix * rows * columns, grouping.size);
  };

  const Encoding guessing = encoding.prepared_for(w);
  Encoding measuring = encoding;
  Parts parts = encode_by_default(encoding, w, double_quant);
  for (int64_t matrix = 0; matrix < (rank == 3 ? w.shape[0] : 1); ++matrix) {
    const GroupRange groups{first_group(matrix), first_group(matrix + 1)};
    const std::optional<Statistics> given = statistics(matrix);
    if (!given) {
      refine(guessing, w, groups, parts);
      continue;
    }
    const ColumnFeedback inputs = checked(given->inputs, columns);
    if (given->target) check_floats("target", *given->target, {rows, columns});
    if (!keeps_groups_whole(inputs, spec)) {
      measuring.importance = {inputs.importance, columns, element_count(w.shape), true};
      refine(measuring, w, groups, parts);
    }
    round_with_feedback(encoding, w, matrix, inputs, checked(given->outputs, rows), given->target,
                        parts);
  }
  return parts;
}

}  // namespace packmul::detail
