#include "cpu/dense.h"

#include <algorithm>
#include <vector>

namespace packmul::detail::cpu {
namespace {

// The inputs that a task sums over, and the first of its rows of activations.
struct Extent {
  int64_t first_input;
  int64_t end_input;
  int64_t matrix;
  int64_t first_x_row;
};

void accumulate(const Kernels& kernels, const Activations& x, const DenseOperand& operand,
                int64_t outputs, const Extent& extent, const Task& task, Scratch& scratch) {
  const int64_t first_output = task.first_tile * kLanes;
  const int64_t width = std::min(task.tiles * kLanes, outputs - first_output);
  // Tiles that have to be turned are used a few at a time, while they are in the first-level cache.
  const int64_t step = operand.transposed ? kernels.float_tiles : task.tiles;
  for (int64_t input = extent.first_input; input < extent.end_input; input += kFloatChunk) {
    const int64_t depth = std::min<int64_t>(kFloatChunk, extent.end_input - input);
    for (int64_t first = 0; first < task.tiles; first += step) {
      const int64_t own = std::min(step * kLanes, width - first * kLanes);
      read_tiles(kernels, operand,
                 {extent.matrix, first_output + first * kLanes, own, input, depth}, scratch);
      multiply_tiles(kernels, scratch.float_tiles.data(), ceil_div(own, kLanes), depth,
                     x.rows(extent.first_x_row, task.segment.rows, input),
                     task.sums(scratch, first));
    }
  }
}

}  // namespace

// The other lanes are not used, but stale subnormals would be slow.
void read_tiles(const Kernels& kernels, const DenseOperand& operand, const DensePart& part,
                Scratch& scratch) {
  float* staged = scratch.second_tile.front().lanes.data();
  const int64_t tiles = ceil_div(part.outputs, kLanes);
  if (!operand.transposed) {
    std::fill(staged + part.outputs, staged + tiles * kLanes, 0.0F);
    for (int64_t i = 0; i < part.inputs; ++i) {
      operand.read(part.matrix, part.first_input + i, part.first_output, part.outputs, staged);
      for (int64_t tile = 0; tile < tiles; ++tile) {
        scratch.float_tiles[tile][i] = scratch.second_tile[tile];
      }
    }
    return;
  }
  for (int64_t tile = 0; tile < tiles; ++tile) {
    const int64_t rows = std::min<int64_t>(kLanes, part.outputs - tile * kLanes);
    for (int64_t i = 0; i < rows; ++i) {
      operand.read(part.matrix, part.first_output + tile * kLanes + i, part.first_input,
                   part.inputs, staged + i * kFloatChunk);
    }
    std::fill(staged + rows * kFloatChunk, staged + kLanes * kFloatChunk, 0.0F);
    for (int64_t i = 0; i < part.inputs; i += kLanes) {
      kernels.transpose(staged + i, kFloatChunk, &scratch.float_tiles[tile][i]);
    }
  }
}

DenseOperand dense_operand(const Kernels& kernels, const Matrix& first, bool transposed) {
  const int64_t size = size_of(first.dtype);
  return {[&kernels, first, size, transposed](int64_t matrix, int64_t row, int64_t column,
                                              int64_t count, float* to) {
            const auto* run = static_cast<const std::byte*>(first.data) +
                              ((matrix * first.rows + row) * first.columns + column) * size;
            // Runs are too short for the hardware to see what comes next.
            const std::byte* later = run + (transposed ? kLanes : 8) * first.columns * size;
            for (int64_t at = 0; at < count * size; at += kCacheLine)
              __builtin_prefetch(later + at);
            kernels.widen(run, first.dtype, count, to);
          },
          transposed};
}

void accumulate_dense(const Kernels& kernels, const Activations& x, const DenseOperand& operand,
                      int64_t depth, int64_t outputs, const Task& task, Scratch& scratch) {
  accumulate(kernels, x, operand, outputs, {0, depth, task.segment.matrix, task.segment.first_row},
             task, scratch);
}

void multiply_dense(const Kernels& kernels, const Activations& x, const DenseOperand& operand,
                    int64_t depth, std::span<const Segment> segments, const Output& out) {
  run_product(kernels, segments, depth, kDenseTileStep, out,
              [&](const Task& task, Scratch& scratch) {
                accumulate_dense(kernels, x, operand, depth, out.columns, task, scratch);
              });
}

void multiply_within_groups(const Kernels& kernels, const Activations& x, int64_t x_rows,
                            const Matrix& rhs, std::span<const Segment> groups, const Output& out) {
  std::vector<Segment> results;
  for (const Segment& group : groups)
    results.push_back({group.matrix * x_rows, x_rows, group.matrix});
  const DenseOperand operand = dense_operand(kernels, rhs, false);
  const int64_t usual_depth = rhs.rows / std::max<int64_t>(std::ssize(groups), 1);
  run_product(kernels, results, usual_depth, kDenseTileStep, out,
              [&](const Task& task, Scratch& scratch) {
                const Segment& group = groups[task.segment.matrix];
                accumulate(kernels, x, operand, out.columns,
                           {group.first_row, group.first_row + group.rows, 0,
                            task.segment.first_row - group.matrix * x_rows},
                           task, scratch);
              });
}

}  // namespace packmul::detail::cpu
