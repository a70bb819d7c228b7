// Products whose second operand is floats, through the same tiles and scheduler as packed ones.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "cpu/activations.h"
#include "cpu/schedule.h"

namespace packmul::detail::cpu {

/// A stack of matrices, read a run at a time.
struct DenseOperand {
  /// Gives `count` floats of a matrix's row, from `column`.
  std::function<void(int64_t matrix, int64_t row, int64_t column, int64_t count, float* to)> read;
  /// Whether rows are outputs, as in a linear layer's weight, rather than inputs.
  bool transposed = false;
};

/// A stack of `rows` by `columns` matrices in memory.
DenseOperand dense_operand(const Kernels& kernels, const Matrix& first, bool transposed);

/// Some outputs and inputs of a matrix: no more than a task's tiles hold.
struct DensePart {
  int64_t matrix;
  int64_t first_output;
  int64_t outputs;
  int64_t first_input;
  int64_t inputs;
};

/// Fills `scratch.float_tiles` from the first, with zeros in the lanes past the last output.
void read_tiles(const Kernels& kernels, const DenseOperand& operand, const DensePart& part,
                Scratch& scratch);

/// Dense products start their tasks on multiples of this many tiles.
inline constexpr int64_t kDenseTileStep = 4;

/// One task of `multiply_dense`, for a product with so many `outputs`.
void accumulate_dense(const Kernels& kernels, const Activations& x, const DenseOperand& operand,
                      int64_t depth, int64_t outputs, const Task& task, Scratch& scratch);

/// `out[r] = x[r] @ matrix` for the rows of each segment. The sums are `depth` long.
void multiply_dense(const Kernels& kernels, const Activations& x, const DenseOperand& operand,
                    int64_t depth, std::span<const Segment> segments, const Output& out);

/// Here the groups cut the sums: group j gives `x[:, its rows] @ rhs[its rows]`, which goes to the
/// `x_rows` rows of `out` from `j * x_rows`.
void multiply_within_groups(const Kernels& kernels, const Activations& x, int64_t x_rows,
                            const Matrix& rhs, std::span<const Segment> groups, const Output& out);

}  // namespace packmul::detail::cpu
