#include "cpu/ordered.h"

#include <algorithm>

namespace packmul::detail::cpu {
namespace {

// The same rows, each with section `index` of its matrix.
void name_sections(const Packed& weight, std::span<const Segment> segments, int64_t index,
                   std::vector<Segment>& sections) {
  sections.assign(segments.begin(), segments.end());
  for (Segment& each : sections) {
    each.matrix = each.matrix * weight.geometry().sections_per_matrix() + index;
  }
}

int64_t end_of(std::span<const Segment> segments) {
  return segments.empty() ? 0 : segments.back().first_row + segments.back().rows;
}

// Calls `visit(row, section)` for each row of the segments, which are in order, in parallel.
template <class Visit>
void for_each_row(std::span<const Segment> segments, int64_t cost, const Visit& visit) {
  parallel_ranges(end_of(segments), cost, [&](int64_t begin, int64_t end) {
    for (const Segment& segment : segments) {
      const int64_t stop = std::min(end, segment.first_row + segment.rows);
      for (int64_t row = std::max(begin, segment.first_row); row < stop; ++row) {
        visit(row, segment.matrix);
      }
    }
  });
}

// Each section's share of the inputs gives sums in its own order, which are put back and added.
void multiply_across(const KernelPlan& plan, const Matrix& x, const Packed& weight,
                     std::span<const Segment> segments, const Output& out) {
  const Packed held = weight.held();
  const int64_t depth = held.geometry().rows;
  const int64_t columns = held.geometry().columns;
  const int64_t count = weight.geometry().sections_per_matrix();
  const auto last = static_cast<uint32_t>(columns - 1);
  const Array as_held(DType::kFloat32, {x.rows, columns});
  std::vector<float> sums(x.rows * columns);
  std::vector<Segment> sections;
  Activations share;
  for (int64_t index = 0; index < count; ++index) {
    name_sections(weight, segments, index, sections);
    share.reshape(x.rows, depth, plan.form);
    for_each_row(sections, depth, [&](int64_t row, int64_t) {
      const int64_t first = (row * x.columns + index * depth) * size_of(x.dtype);
      share.set_row(*plan.kernels, row,
                    {static_cast<const std::byte*>(x.data) + first, x.dtype, 1, depth});
    });
    multiply(plan, share, held, sections, {as_held.data(), DType::kFloat32, columns});
    for_each_row(sections, columns, [&](int64_t row, int64_t section) {
      const uint32_t* places = weight.places(section);
      const float* from = as_held.data<float>() + row * columns;
      float* to = sums.data() + row * columns;
      for (int64_t i = 0; i < columns; ++i) to[i] += from[std::min(places[i], last)];
    });
  }
  for_each_row(segments, columns, [&](int64_t row, int64_t) {
    plan.kernels->narrow(sums.data() + row * columns, columns, out.dtype,
                         static_cast<std::byte*>(out.data) + row * out.stride * size_of(out.dtype));
  });
}

}  // namespace

void OrderedProduct::move_rows(const Activations& x, Operands& operands) const {
  const int64_t columns = held_.geometry().columns;
  const auto last = static_cast<uint32_t>(columns - 1);
  operands.moved.reshape(end_of(operands.segments), columns, plan_.form);
  for_each_row(operands.segments, columns, [&](int64_t row, int64_t section) {
    std::vector<float>& values = thread_scratch().moved_row;
    values.resize(std::max<size_t>(values.size(), columns));
    const uint32_t* places = weight_.places(section);
    const auto* from = reinterpret_cast<const float*>(x.rows(row, 1, 0).data);
    float* to = values.data();
    for (int64_t i = 0; i < columns; ++i) to[std::min(places[i], last)] = from[i];
    operands.moved.set_row(*plan_.kernels, row, {to, DType::kFloat32, 1, columns});
  });
}

void OrderedProduct::run(const Activations& x, std::span<const Segment> segments, const Output& out,
                         int64_t addend_step, Operands& operands) const {
  const int64_t count = weight_.geometry().sections_per_matrix();
  const int64_t outputs = held_.geometry().rows;
  for (int64_t index = 0; index < count; ++index) {
    name_sections(weight_, segments, index, operands.segments);
    move_rows(x, operands);
    product_.cut(operands.segments, operands.schedule);
    parallel_for(operands.schedule.size(), [&](int64_t number) {
      const Task task = operands.schedule[number];
      Output own = out;
      own.data = static_cast<std::byte*>(out.data) + index * outputs * size_of(out.dtype);
      own.columns = outputs;
      if (out.addend != nullptr) {
        const int64_t first = task.segment.matrix / count * addend_step + index * outputs;
        own.addend = static_cast<const std::byte*>(out.addend) + first * size_of(out.addend_dtype);
      }
      run_task(*plan_.kernels, task, own, [&](const Task&, Scratch& scratch) {
        product_.accumulate(operands.moved, task, scratch);
      });
    });
  }
}

void multiply_ordered(const KernelPlan& plan, const Matrix& x, const Packed& weight,
                      std::span<const Segment> segments, const Output& out) {
  if (plan.direction == Direction::kAcrossGroups) {
    multiply_across(plan, x, weight, segments, out);
    return;
  }
  OrderedProduct::Operands operands;
  OrderedProduct(plan, weight)
      .run(Activations::floats(*plan.kernels, x), segments, out, 0, operands);
}

}  // namespace packmul::detail::cpu
