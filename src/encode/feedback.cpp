// GPTQ's error feedback, in the form that needs no inverse. A row with errors e = w - q costs
// e' H e, which is the sum over j of D[j] * (e[j] + F[j, :j] . e[:j])^2. So each column in turn is
// rounded from w[j] + F[j, :j] . e[:j].
//
// Where the order keeps groups whole, a group's scale is chosen when its turn comes: each candidate
// is tried with that feedback, and judged by that cost. Otherwise the stored scales stay.
//
// Rows do the same for each other, a stage at a time, if it is known how their outputs' errors add.
#include "encode/feedback.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "encode/coded_scales.h"
#include "encode/elements.h"
#include "encode/entries.h"
#include "encode/groups.h"

namespace packmul::detail {
namespace {

// Each row of a tile is a lane, so no sum depends on the width of a vector.
constexpr int64_t kRows = 32;
static_assert(kStageRows % kRows == 0);
using Column = std::array<float, kRows>;
// So many columns of errors stay in the first-level cache.
constexpr int64_t kBlock = 128;

// Consecutive places in the order. With a coupling, they are one whole group.
struct Run {
  int64_t begin;
  int64_t end;
  std::optional<Coupling> coupling = std::nullopt;
};

struct Job {
  const Encoding& encoding;
  const ArrayView& w;
  const ColumnFeedback& columns;
  const RowFeedback& rows;
  std::span<const Run> runs;
  std::span<float> errors;  // [in, out], each in its order, if rows are fed
};

Coupling coupling_of(const ColumnFeedback& columns, int64_t begin, int64_t size) {
  Coupling coupling{std::vector<float>(size), std::vector<float>(size * size),
                    std::vector<float>(size)};
  for (int64_t j = 0; j < size; ++j) {
    float* shares = &coupling.feedback[j * size];
    const int64_t first = (begin + j) * std::ssize(columns.order) + begin;
    read_floats(columns.shares, DType::kFloat32, {first, j}, shares);
    shares[j] = 1;
    coupling.weights[j] = columns.importance[columns.order[begin + j]];
    coupling.ones[j] = std::accumulate(shares, shares + size, 0.0F);
  }
  return coupling;
}

// Where the run that starts at `begin` would end, if it were one whole group.
int64_t group_end(const ColumnFeedback& columns, int64_t size, int64_t begin) {
  return begin + std::min(size, std::ssize(columns.order) - columns.order[begin] / size * size);
}

std::vector<Run> runs_of(const ColumnFeedback& columns, const Spec& spec) {
  const int64_t count = std::ssize(columns.order);
  const bool whole = keeps_groups_whole(columns, spec);
  std::vector<Run> runs;
  for (int64_t begin = 0; begin < count; begin = runs.back().end) {
    if (whole) {
      const int64_t end = group_end(columns, Grouping(spec).size, begin);
      runs.push_back({begin, end, coupling_of(columns, begin, end - begin)});
    } else {
      runs.push_back({begin, std::min(count, begin + kBlock)});
    }
  }
  return runs;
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

// Up to `kRows` rows, from one place in their order.
class Tile {
 public:
  Tile(const Job& job, Parts& parts, int64_t matrix, int64_t place, int64_t rows)
      : job_(job),
        parts_(parts),
        grouping_(parts.spec),
        scalings_(parts),
        columns_(std::ssize(job.columns.order)),
        place_(place),
        rows_(rows),
        values_(columns_),
        state_(columns_) {
    for (int64_t row = 0; row < rows; ++row) {
      starts_[row] = (matrix * std::ssize(job.rows.order) + job.rows.order[place + row]) * columns_;
    }
  }

  void read(const ArrayView& target, int64_t first) {
    std::vector<float> line(columns_);
    for (int64_t row = 0; row < rows_; ++row) {
      const int64_t start = first + job_.rows.order[place_ + row] * columns_;
      read_floats(target.data, target.dtype, {start, columns_}, line.data());
      for (int64_t j = 0; j < columns_; ++j) values_[j][row] = line[job_.columns.order[j]];
    }
  }

  // Takes on the errors of the `count` rows from place `begin`.
  void make_up_for(int64_t begin, int64_t count) {
    std::vector<Column> shares(count);
    for (int64_t row = 0; row < rows_; ++row) {
      for (int64_t i = 0; i < count; ++i) {
        shares[i][row] = load<float>(job_.rows.shares, (place_ + row) * job_.rows.block + i);
      }
    }
    for (int64_t j = 0; j < columns_; ++j) {
      for (int64_t row = 0; row < rows_; ++row) error(row, j) = values_[j][row];
      feed(shares, job_.errors.data(), j * std::ssize(job_.rows.order) + begin, values_[j]);
    }
  }

  void round() {
    int64_t fed = 0;  // the errors before this have reached every later column
    for (const Run& run : job_.runs) {
      for (int64_t j = run.begin; j < run.end; ++j) feed_column(j, fed, run.begin);
      if (const auto& coupling = run.coupling) {
        round_group(run, *coupling);
      } else {
        round_columns(run);
      }
      if (run.end - fed < kBlock) continue;
      for (int64_t j = run.end; j < columns_; ++j) feed_column(j, fed, run.end);
      fed = run.end;
    }
  }

 private:
  int64_t element(int64_t row, int64_t j) const { return starts_[row] + job_.columns.order[j]; }

  float& error(int64_t row, int64_t j) const {
    return job_.errors[j * std::ssize(job_.rows.order) + place_ + row];
  }

  void feed_column(int64_t j, int64_t from, int64_t to) {
    feed(std::span(state_).subspan(from, to - from), job_.columns.shares, j * columns_ + from,
         state_[j]);
  }

  void settle(int64_t row, int64_t j, uint8_t code, Scaling scaling) {
    parts_.codes.data<uint8_t>()[element(row, j)] = code;
    const float decoded = decode(parts_.table[code], scaling, job_.encoding.format().has_offset());
    state_[j][row] = values_[j][row] - decoded;
    if (!job_.errors.empty()) error(row, j) -= decoded;
  }

  // Under the scales that are stored already.
  void round_columns(const Run& run) {
    with_entries(job_.encoding, [&](const auto& entries) {
      for (int64_t j = run.begin; j < run.end; ++j) {
        feed_column(j, run.begin, j);
        for (int64_t row = 0; row < rows_; ++row) {
          const Scaling scaling = scalings_[grouping_.group_of(element(row, j))];
          const float wanted = (values_[j][row] + state_[j][row] - scaling.offset) / scaling.scale;
          const uint8_t before = parts_.codes.data<uint8_t>()[element(row, j)];
          settle(row, j, std::isfinite(wanted) ? entries.code(wanted) : before, scaling);
        }
      }
    });
  }

  // A group of zeros stays one.
  bool is_pruned(int64_t group, std::span<float> scratch) const {
    read_floats(job_.w.data, job_.w.dtype, grouping_.elements(group), scratch.data());
    return std::all_of(scratch.begin(), scratch.end(), [](float value) { return value == 0; });
  }

  void round_group(const Run& run, const Coupling& coupling) {
    const int64_t size = run.end - run.begin;
    const std::span<const Column> values = std::span(values_).subspan(run.begin, size);
    // With F for the group's own block, and s for what it has been fed: F w + s, and -F^-1 s.
    std::vector<Column> coupled(size);
    std::vector<Column> shifts(size);
    for (int64_t i = 0; i < size; ++i) {
      const float* shares = &coupling.feedback[i * size];
      coupled[i] = state_[run.begin + i];
      feed(values.first(i + 1), shares, 0, coupled[i]);
      shifts[i] = state_[run.begin + i];
      feed(std::span(shifts).first(i), shares, 0, shifts[i]);
      for (float& shift : shifts[i]) shift = -shift;
    }

    std::vector<float> ideal(size);
    std::vector<float> own(size);
    std::vector<float> scratch(size);
    std::vector<uint8_t> codes(size);
    for (int64_t row = 0; row < rows_; ++row) {
      for (int64_t i = 0; i < size; ++i) {
        ideal[i] = values[i][row] - shifts[i][row];
        own[i] = coupled[i][row];
        codes[i] = parts_.codes.data<uint8_t>()[element(row, run.begin + i)];
      }
      const int64_t group = grouping_.group_of(element(row, run.begin));
      const Choices choices = choices_for(parts_, scalings_, group);
      if (!is_pruned(group, scratch)) {
        const auto found =
            search_coupled(job_.encoding, measure(ideal), own, coupling, codes.data(), choices);
        if (found) store_scaling(parts_, group, choices, *found);
      }
      const Scaling scaling = scalings_[group];
      for (int64_t i = 0; i < size; ++i) settle(row, run.begin + i, codes[i], scaling);
    }
  }

  const Job& job_;
  Parts& parts_;
  Grouping grouping_;
  Scalings scalings_;
  int64_t columns_;
  int64_t place_;
  int64_t rows_;
  std::array<int64_t, kRows> starts_{};  // in `parts_`
  std::vector<Column> values_;           // these two are in the order of rounding
  // What has been fed to a column until it is rounded, and from then on its error.
  std::vector<Column> state_;
};

}  // namespace

bool keeps_groups_whole(const ColumnFeedback& columns, const Spec& spec) {
  const int64_t count = std::ssize(columns.order);
  const int64_t size = Grouping(spec).size;
  if (std::min(size, count) > kLongestCoupledGroup || (!spec.axis && count % size != 0))
    return false;
  for (int64_t begin = 0, end = 0; begin < count; begin = end) {
    end = group_end(columns, size, begin);
    for (int64_t j = begin; j < end; ++j) {
      if (columns.order[j] / size != columns.order[begin] / size) return false;
    }
  }
  return true;
}

void round_with_feedback(const Encoding& encoding, const ArrayView& w, int64_t matrix,
                         const ColumnFeedback& columns, const RowFeedback& rows,
                         const std::optional<ArrayView>& target, Parts& parts) {
  const int64_t count = std::ssize(rows.order);
  const bool fed = rows.shares != nullptr;
  const std::vector<Run> runs = runs_of(columns, parts.spec);
  std::vector<float> errors(fed ? columns.order.size() * count : 0);
  const Job job{encoding, w, columns, rows, runs, errors};

  const int64_t stage = fed ? kStageRows : rows.block;
  const int64_t tiles = ceil_div(stage, kRows);
  for (int64_t done = 0; done < rows.block; done += stage) {
    parallel_for(ceil_div(count, rows.block) * tiles, [&](int64_t index) {
      const int64_t begin = index / tiles * rows.block;
      const int64_t place = begin + done + index % tiles * kRows;
      const int64_t left = std::min(count, begin + rows.block) - place;
      if (left <= 0) return;
      Tile tile(job, parts, matrix, place, std::min(kRows, left));
      tile.read(target.value_or(w), target ? 0 : matrix * count * std::ssize(columns.order));
      if (fed) tile.make_up_for(begin, done);
      tile.round();
    });
  }
}

}  // namespace packmul::detail
