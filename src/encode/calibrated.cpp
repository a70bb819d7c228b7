// GPTQ's error feedback, in the form that needs no inverse. A row with errors e = w - q costs
// e' H e, which is the sum over j of D[j] * (e[j] + F[j, :j] . e[:j])^2. So scales are searched
// with D as the importance, and then each column in turn is rounded from w[j] + F[j, :j] . e[:j].
// Scales are fixed before any code is, which lets columns go in any order at an unchanged layout.
#include "encode/calibrated.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "encode/elements.h"
#include "encode/encode.h"
#include "encode/entries.h"
#include "encode/groups.h"

namespace packmul::detail {
namespace {

constexpr std::string_view kOp = "calibrate";

// Rows are independent, so each is a lane, and no sum depends on the width of a vector.
constexpr int64_t kRows = 32;
using Column = std::array<float, kRows>;
// So many columns of errors stay in the first-level cache.
constexpr int64_t kBlock = 128;

struct Factors {
  std::vector<int64_t> order;
  std::vector<float> importance;
  const void* feedback;
};

Factors checked(const InputStatistics& given, int64_t columns) {
  check_shape(kOp, "order", given.order.shape, {columns});
  check_shape(kOp, "feedback", given.feedback.shape, {columns, columns});
  check_shape(kOp, "importance", given.importance.shape, {columns});
  for (const DType dtype : {given.feedback.dtype, given.importance.dtype}) {
    if (dtype != DType::kFloat32) fail<TypeError>(kOp, "factors must be float32, not ", dtype);
  }
  Factors factors{read_integers(kOp, "order", given.order), std::vector<float>(columns),
                  given.feedback.data};
  std::vector<bool> seen(columns);
  for (const int64_t column : factors.order) {
    if (column < 0 || column >= columns || seen[column]) {
      fail(kOp, "order must hold each of ", columns, " columns once, but has a stray ", column);
    }
    seen[column] = true;
  }
  read_floats(given.importance.data, DType::kFloat32, {0, columns}, factors.importance.data());
  for (const float value : factors.importance) {
    if (!(value > 0) || std::isinf(value)) fail(kOp, "importance must be positive, not ", value);
  }
  return factors;
}

// Adds `errors`, times the elements of `feedback` from `first`, to `sum`.
PACKMUL_ALSO_FOR_AVX2 void feed(std::span<const Column> errors, const void* feedback, int64_t first,
                                Column& sum) {
  Column total = sum;
  for (const Column& error : errors) {
    const auto share = load<float>(feedback, first++);
    for (int64_t row = 0; row < kRows; ++row) total[row] += share * error[row];
  }
  sum = total;
}

// Chooses the codes of up to `kRows` rows again.
template <class Entries>
void round_rows(const Entries& entries, const ArrayView& w, const Factors& factors,
                int64_t first_row, int64_t rows, Parts& parts) {
  const int64_t columns = std::ssize(factors.order);
  const Grouping grouping(parts.spec);
  const Scalings scalings(parts);
  const bool has_offset = parts.spec.format->has_offset();
  // What has been fed to a column until it is rounded, and from then on its error.
  std::vector<Column> state(columns);

  const auto round_column = [&](int64_t j) {
    const Slice slice{first_row * columns + factors.order[j], rows, columns};
    Column values;
    read_floats(w.data, w.dtype, slice, values.data());
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t element = slice.first + row * columns;
      const Scaling scaling = scalings[grouping.group_of(element)];
      const float wanted = (values[row] + state[j][row] - scaling.offset) / scaling.scale;
      uint8_t& code = parts.codes.data<uint8_t>()[element];
      if (std::isfinite(wanted)) code = entries.code(wanted);
      state[j][row] = values[row] - decode(parts.table[code], scaling, has_offset);
    }
  };
  const auto feed_column = [&](int64_t j, int64_t from, int64_t count) {
    feed(std::span(state).subspan(from, count), factors.feedback, j * columns + from, state[j]);
  };
  for (int64_t begin = 0; begin < columns; begin += kBlock) {
    const int64_t end = std::min(columns, begin + kBlock);
    for (int64_t j = begin; j < end; ++j) {
      feed_column(j, begin, j - begin);
      round_column(j);
    }
    for (int64_t j = end; j < columns; ++j) feed_column(j, begin, end - begin);
  }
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
    const std::optional<InputStatistics> given = statistics(matrix);
    if (!given) {
      refine(guessing, w, groups, parts);
      continue;
    }
    const Factors factors = checked(*given, columns);
    measuring.importance = {factors.importance, columns, element_count(w.shape), true};
    refine(measuring, w, groups, parts);
    with_entries(encoding, [&](const auto& entries) {
      parallel_for(ceil_div(rows, kRows), [&](int64_t tile) {
        const int64_t row = tile * kRows;
        round_rows(entries, w, factors, matrix * rows + row, std::min(kRows, rows - row), parts);
      });
    });
  }
  return parts;
}

}  // namespace packmul::detail
