// A model's products: planned once, and then run without allocating.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "cpu/dense.h"
#include "cpu/ordered.h"
#include "decoder/adapter.h"
#include "decoder/weights.h"

namespace packmul::detail::lm {

/// Linear layers that read the same rows, with their outputs side by side. A row is rounded once
/// for each form that any of them takes, and all their tasks make one loop.
class Projection {
 public:
  /// Working memory, which projections that run one after another can share.
  struct Operands {
    std::array<cpu::Activations, cpu::kForms> forms;
    std::vector<cpu::Schedule> schedules;
    cpu::OrderedProduct::Operands ordered;
    Buffer<float> lowered;
  };

  Projection(const cpu::Kernels& kernels, std::span<const Linear> linears, Precision precision);

  int64_t inputs() const { return inputs_; }
  int64_t outputs() const { return outputs_; }

  /// Makes room for rows, which threads may then set at once.
  void begin(int64_t rows, Operands& operands) const;
  void set_row(int64_t row, const float* x, Operands& operands) const;
  void copy_row(int64_t from, int64_t to, Operands& operands) const;

  /// Writes the rows of `out` that `segments` name, each by its own expert.
  void run(std::span<const cpu::Segment> segments, Operands& operands, float* out) const;
  void run(int64_t rows, Operands& operands, float* out) const {
    run(std::array{cpu::Segment{0, rows, 0}}, operands, out);
  }

 private:
  struct Part {
    Weight weight;
    std::vector<float> bias;
    int64_t first_output;
    int64_t outputs;
    cpu::Form form = {};
    // A float weight that has none of these is [outputs, inputs].
    std::shared_ptr<const cpu::OrderedProduct> ordered = nullptr;
    std::optional<cpu::PackedProduct> packed = std::nullopt;
    std::optional<cpu::DenseOperand> transposed = std::nullopt;
    std::optional<Raising> adapter = std::nullopt;
    int64_t first_lowered = 0;
  };

  void take_form(cpu::Form form);
  void run_parts(std::span<const cpu::Segment> segments, Operands& operands, float* out) const;
  void run_adapters(std::span<const cpu::Segment> segments, Operands& operands, float* out) const;
  cpu::Output output_of(const Part& part, int64_t matrix, float* out) const;
  void run_task(const Part& part, const cpu::Task& task, const Operands& operands,
                float* out) const;

  const cpu::Kernels* kernels_;
  int64_t inputs_;
  int64_t outputs_ = 0;
  std::vector<Part> parts_;
  std::vector<cpu::Form> forms_;                // without repeats
  std::shared_ptr<const Projection> lowering_;  // the first halves of the adapters, if any
};

}  // namespace packmul::detail::lm
