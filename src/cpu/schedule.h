// Cutting products into tasks, and sharing those among threads. A task owns its outputs and sums
// them from first input to last, so neither the cut nor the thread count shows in a result.
#pragma once

#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include "base/threads.h"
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
  /// Elements from one row to the next.
  int64_t stride = columns;
};

/// The tasks of one product. One that is cut again reuses its memory.
class Schedule {
 public:
  /// `depth` is the length of the sums, and tasks start on multiples of `tile_step` tiles.
  /// Tasks taller than `kTaskRows` are narrower.
  void cut(std::span<const Segment> segments, int64_t outputs, int64_t depth, int64_t tile_step,
           int64_t most_rows = kTaskRows);

  int64_t size() const { return size_; }
  Task operator[](int64_t index) const;

 private:
  /// Some rows of a segment, and the number of their first task.
  struct Stripe {
    Segment segment;
    int64_t first_task = 0;
    int64_t tiles_per_task = 0;
  };

  std::vector<Stripe> stripes_;
  int64_t tiles_ = 0;
  int64_t size_ = 0;
};

void write_out(const Kernels& kernels, const Task& task, Scratch& scratch, const Output& out);

/// Calls `accumulate(task, scratch)` to add the task's products to its sums, then writes them out.
template <class Accumulate>
void run_task(const Kernels& kernels, const Task& task, const Output& out,
              const Accumulate& accumulate) {
  Scratch& scratch = thread_scratch();
  std::memset(scratch.sums.data(), 0, task.tiles * task.segment.rows * sizeof(FloatLine));
  accumulate(task, scratch);
  write_out(kernels, task, scratch, out);
}

/// Cuts a product, and runs all its tasks.
template <class Accumulate>
void run_product(const Kernels& kernels, std::span<const Segment> segments, int64_t depth,
                 int64_t tile_step, const Output& out, const Accumulate& accumulate) {
  Schedule schedule;
  schedule.cut(segments, out.columns, depth, tile_step);
  parallel_for(schedule.size(),
               [&](int64_t index) { run_task(kernels, schedule[index], out, accumulate); });
}

}  // namespace packmul::detail::cpu
