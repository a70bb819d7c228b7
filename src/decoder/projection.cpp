#include "decoder/projection.h"

#include <algorithm>

#include "ops/checks.h"

namespace packmul::detail::lm {

Projection::Projection(const cpu::Kernels& kernels, std::span<const Linear> linears,
                       Precision precision)
    : kernels_(&kernels), inputs_(inputs_of(linears.front())) {
  std::vector<Linear> downs;
  for (const Linear& linear : linears) {
    Part part{linear.weight, floats_of(linear.bias), outputs_, outputs_of(linear)};
    if (const auto* q = std::get_if<QuantizedTensor>(&linear.weight)) {
      const Packed& weight = q->packed();
      const Product product = linear.transposed ? Product::kMatmul : Product::kLinear;
      const bool along = sums_along_groups(weight.spec(), summed_axis(product, weight.spec()));
      const cpu::KernelPlan plan = cpu::choose_plan(
          kernels, weight.geometry(),
          along ? cpu::Direction::kAlongGroups : cpu::Direction::kAcrossGroups, precision);
      if (!weight.spec().is_ordered()) {
        part.packed.emplace(plan, weight);
        part.form = plan.form;
      } else if (along) {
        part.ordered = std::make_shared<const cpu::OrderedProduct>(plan, weight);
      } else {
        fail("Decoder", "a weight with an order of columns can't be transposed");
      }
    } else if (linear.transposed) {
      const auto& floats = std::get<ArrayView>(linear.weight);
      part.transposed =
          cpu::dense_operand(kernels, {floats.data, floats.dtype, inputs_, part.outputs}, false);
    }
    if (linear.adapter) {
      part.adapter.emplace(kernels, *linear.adapter);
      part.first_lowered = outputs_of(downs);
      downs.push_back({linear.adapter->down});
    }
    take_form(part.form);
    outputs_ += part.outputs;
    parts_.push_back(std::move(part));
  }
  if (!downs.empty()) {
    lowering_ = std::make_shared<const Projection>(kernels, downs, Precision::kExact);
    take_form({});
  }
}

void Projection::take_form(cpu::Form form) {
  if (std::find(forms_.begin(), forms_.end(), form) == forms_.end()) forms_.push_back(form);
}

void Projection::begin(int64_t rows, Operands& operands) const {
  for (const cpu::Form form : forms_) operands.forms[form.index()].reshape(rows, inputs_, form);
}

void Projection::set_row(int64_t row, const float* x, Operands& operands) const {
  for (const cpu::Form form : forms_) {
    operands.forms[form.index()].set_row(*kernels_, row, {x, DType::kFloat32, 1, inputs_});
  }
}

void Projection::copy_row(int64_t from, int64_t to, Operands& operands) const {
  for (const cpu::Form form : forms_) operands.forms[form.index()].copy_row(from, to);
}

void Projection::run(std::span<const cpu::Segment> segments, Operands& operands, float* out) const {
  run_parts(segments, operands, out);
  if (lowering_) run_adapters(segments, operands, out);
}

void Projection::run_adapters(std::span<const cpu::Segment> segments, Operands& operands,
                              float* out) const {
  int64_t rows = 0;
  for (const cpu::Segment& each : segments) rows = std::max(rows, each.first_row + each.rows);
  const int64_t ranks = lowering_->outputs();
  float* lowered = operands.lowered.reserve(rows * ranks);
  lowering_->run_parts(segments, operands, lowered);
  for (const Part& part : parts_) {
    if (!part.adapter) continue;
    part.adapter->add(lowered + part.first_lowered, ranks, segments, operands.schedules.front(),
                      out + part.first_output, outputs_);
  }
}

void Projection::run_parts(std::span<const cpu::Segment> segments, Operands& operands,
                           float* out) const {
  std::vector<cpu::Schedule>& schedules = operands.schedules;
  if (schedules.size() < parts_.size()) schedules.resize(parts_.size());
  int64_t tasks = 0;
  for (size_t i = 0; i < parts_.size(); ++i) {
    const Part& part = parts_[i];
    if (part.ordered) {
      part.ordered->run(operands.forms[cpu::Form().index()], segments, output_of(part, 0, out),
                        part.outputs, operands.ordered);
      schedules[i].cut({}, part.outputs, inputs_, 1);
    } else if (part.packed) {
      part.packed->cut(segments, schedules[i]);
    } else {
      schedules[i].cut(segments, part.outputs, inputs_, part.transposed ? cpu::kDenseTileStep : 1);
    }
    tasks += schedules[i].size();
  }
  parallel_for(tasks, [&](int64_t index) {
    size_t i = 0;
    while (index >= schedules[i].size()) index -= schedules[i++].size();
    run_task(parts_[i], schedules[i][index], operands, out);
  });
}

cpu::Output Projection::output_of(const Part& part, int64_t matrix, float* out) const {
  return {.data = out + part.first_output,
          .dtype = DType::kFloat32,
          .columns = part.outputs,
          .addend = part.bias.empty() ? nullptr : &part.bias[matrix * part.outputs],
          .stride = outputs_};
}

void Projection::run_task(const Part& part, const cpu::Task& task, const Operands& operands,
                          float* out) const {
  const cpu::Activations& x = operands.forms[part.form.index()];
  const int64_t first_row = task.segment.matrix * part.outputs;
  const cpu::Output output = output_of(part, task.segment.matrix, out);
  cpu::run_task(*kernels_, task, output, [&](const cpu::Task&, cpu::Scratch& scratch) {
    if (part.packed) {
      part.packed->accumulate(x, task, scratch);
    } else if (part.transposed) {
      cpu::accumulate_dense(*kernels_, x, *part.transposed, inputs_, part.outputs, task, scratch);
    } else {
      const auto& floats = std::get<ArrayView>(part.weight);
      for (int64_t tile = 0; tile < task.tiles; ++tile) {
        const int64_t first = (task.first_tile + tile) * kLanes;
        const int64_t skipped = (first_row + first) * inputs_ * size_of(floats.dtype);
        kernels_->multiply_plain(static_cast<const std::byte*>(floats.data) + skipped, floats.dtype,
                                 std::min<int64_t>(kLanes, part.outputs - first), inputs_,
                                 x.rows(task.segment.first_row, task.segment.rows, 0),
                                 task.sums(scratch, tile));
      }
    }
  });
}

}  // namespace packmul::detail::lm
