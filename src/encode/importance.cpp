#include "encode/importance.h"

#include <algorithm>
#include <array>

#include "base/threads.h"

namespace packmul::detail {
namespace {

// With fewer rows, a column could be quiet by chance.
constexpr int64_t kFewestRows = 64;
// In SmolLM2-135M and GPT-2, a column's input energy grows about as the cube of how far its typical
// magnitude is below this share of the median column's.
constexpr float kQuiet = 0.8F;
constexpr float kMostCost = 500;

constexpr int64_t kColumnsPerTask = 256;

// About the geometric mean of each column's magnitudes, which its few huge weights hardly move.
// A float's bits are nearly its logarithm, and integers sum alike in any order.
void typical_magnitudes(const ArrayView& w, Slice first_row, int64_t rows, float* typical) {
  std::array<float, kColumnsPerTask> values;
  std::array<int64_t, kColumnsPerTask> sums{};
  std::array<int64_t, kColumnsPerTask> counts{};
  for (int64_t row = 0; row < rows; ++row) {
    read_floats(w.data, w.dtype, {first_row.first + row * w.shape.back(), first_row.count},
                values.data());
    for (int64_t i = 0; i < first_row.count; ++i) {
      const uint32_t bits = bits_of(values[i]) & kMagnitudeMask;
      sums[i] += bits;
      counts[i] += bits != 0 ? 1 : 0;  // pruned weights say nothing
    }
  }
  for (int64_t i = 0; i < first_row.count; ++i) {
    typical[i] = counts[i] > 0 ? from_bits(static_cast<uint32_t>(sums[i] / counts[i])) : 0;
  }
}

void turn_into_costs(std::span<float> typical) {
  std::vector<float> sorted(typical.begin(), typical.end());
  const auto median = sorted.begin() + std::ssize(sorted) / 2;
  std::nth_element(sorted.begin(), median, sorted.end(),
                   [](float a, float b) { return bits_of(a) < bits_of(b); });
  for (float& value : typical) {
    const float ratio = value > 0 ? kQuiet * *median / value : 1;
    value = ratio > 1 ? std::min(ratio * ratio * ratio, kMostCost) : 1;
  }
}

}  // namespace

void Importance::read(Slice slice, float* costs) const {
  for (int64_t done = 0; done < slice.count;) {
    const int64_t element = slice.first + done;
    const int64_t count = std::min(slice.count - done, width - element % width);
    std::copy_n(&columns[element / matrix_size * width + element % width], count, costs + done);
    done += count;
  }
}

Importance guess_importance(const Spec& spec, const ArrayView& w) {
  const auto rank = std::ssize(w.shape);
  const int64_t elements = element_count(w.shape);
  if (rank < 2 || spec.axis.value_or(rank - 1) != rank - 1 || elements == 0) return {};
  const int64_t rows = w.shape[rank - 2];
  const int64_t width = w.shape[rank - 1];
  if (rows < kFewestRows) return {};

  const int64_t matrices = elements / (rows * width);
  const int64_t tasks = ceil_div(width, kColumnsPerTask);
  std::vector<float> columns(matrices * width);
  parallel_for(matrices * tasks, [&](int64_t task) {
    const int64_t matrix = task / tasks;
    const int64_t column = task % tasks * kColumnsPerTask;
    const Slice first_row{matrix * rows * width + column,
                          std::min(kColumnsPerTask, width - column)};
    typical_magnitudes(w, first_row, rows, &columns[matrix * width + column]);
  });
  for (int64_t matrix = 0; matrix < matrices; ++matrix) {
    turn_into_costs(std::span(columns).subspan(matrix * width, width));
  }
  return {std::move(columns), width, rows * width};
}

}  // namespace packmul::detail
