// Cutting products into tasks, and sharing those among threads. A task owns its outputs and sums
// them from first input to last, so neither the cut nor the thread count shows in a result.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "cpu/scratch.h"

namespace packmul::detail::cpu {

/// Consecutive rows that multiply the same matrix. A plain product is one segment.
struct Segment {
  int64_t first_row;
  int64_t rows;
  int64_t matrix;
};

/// Some rows of one segment, by some tiles of 16 outputs.
struct Task {
  Segment segment;
  int64_t first_tile;
  int64_t tiles;

  /// One line for each row, of the task's tile number `tile`.
  FloatLine* sums(Scratch& scratch, int64_t tile) const {
    return &scratch.sums[tile * segment.rows];
  }
};

struct Output {
  void* data;
  DType dtype;
  int64_t columns;
  /// Added to the sums before they are narrowed: a row for all, or one for each if `addend_rows`.
  const void* addend = nullptr;
  DType addend_dtype = DType::kFloat32;
  bool addend_rows = false;
};

/// Calls `accumulate` to add each task's products to its sums, then writes them out.
/// `depth` is the length of the sums, and tasks start on multiples of `tile_step` tiles.
void run_product(const Kernels& kernels, std::span<const Segment> segments, int64_t depth,
                 int64_t tile_step, const Output& out,
                 const std::function<void(const Task&, Scratch&)>& accumulate);

}  // namespace packmul::detail::cpu
