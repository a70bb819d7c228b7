#include "cpu/schedule.h"

#include <algorithm>

namespace packmul::detail::cpu {
namespace {

// Below this many multiplications, a task costs more to hand out than to run.
constexpr int64_t kLeastWork = 1 << 17;
// Enough that the last task, or a slow core, holds the others up by little.
constexpr int64_t kTasksPerThread = 16;

}  // namespace

// Wide tasks reuse activations from cache, so they are as wide as balance allows.
void Schedule::cut(std::span<const Segment> segments, int64_t outputs, int64_t depth,
                   int64_t tile_step, int64_t most_rows) {
  // A multiple of the height of every register tile.
  constexpr int64_t kRowStep = 24;
  tiles_ = ceil_div(outputs, kLanes);
  stripes_.clear();
  int64_t all_rows = 0;
  for (const Segment& segment : segments) {
    if (segment.rows == 0) continue;
    const int64_t height =
        round_up(ceil_div(segment.rows, ceil_div(segment.rows, most_rows)), kRowStep);
    for (int64_t row = 0; row < segment.rows; row += height) {
      const int64_t rows = std::min(height, segment.rows - row);
      stripes_.push_back({{segment.first_row + row, rows, segment.matrix}});
    }
    all_rows += segment.rows;
  }
  const int64_t share = all_rows * tiles_ / (kTasksPerThread * thread_count());
  const int64_t least = ceil_div(kLeastWork, std::max<int64_t>(depth, 1) * kLanes);
  size_ = 0;
  for (Stripe& stripe : stripes_) {
    const int64_t wanted = ceil_div(std::max(share, least), stripe.segment.rows);
    const int64_t room = kTaskTiles * kTaskRows / std::max<int64_t>(stripe.segment.rows, kTaskRows);
    stripe.tiles_per_task = std::min(round_up(wanted, tile_step), room / tile_step * tile_step);
    stripe.first_task = size_;
    size_ += ceil_div(tiles_, stripe.tiles_per_task);
  }
}

Task Schedule::operator[](int64_t index) const {
  const Stripe& stripe =
      *std::prev(std::partition_point(stripes_.begin(), stripes_.end(), [&](const Stripe& each) {
        return each.first_task <= index;
      }));
  const int64_t first_tile = (index - stripe.first_task) * stripe.tiles_per_task;
  return {stripe.segment, first_tile, std::min(stripe.tiles_per_task, tiles_ - first_tile)};
}

void write_out(const Kernels& kernels, const Task& task, Scratch& scratch, const Output& out) {
  constexpr int64_t kRowsAhead = 8;  // measured on Skylake
  const int64_t column = task.first_tile * kLanes;
  const int64_t count = std::min(task.tiles * kLanes, out.columns - column);
  const int64_t size = size_of(out.dtype);
  alignas(kCacheLine) std::array<float, kTaskTiles * kLanes> values;
  alignas(kCacheLine) std::array<float, kTaskTiles * kLanes> addend;
  for (int64_t row = 0; row < task.segment.rows; ++row) {
    const int64_t at = (task.segment.first_row + row) * out.stride + column;
    std::byte* to = static_cast<std::byte*>(out.data) + at * size;
    // The runs are too short for the hardware to see what comes next.
    for (int64_t i = 0; row + kRowsAhead < task.segment.rows && i < count * size; i += kCacheLine) {
      __builtin_prefetch(to + kRowsAhead * out.stride * size + i, 1);
    }
    if (out.dtype == DType::kFloat32 && out.addend == nullptr && count == task.tiles * kLanes) {
      for (int64_t tile = 0; tile < task.tiles; ++tile)
        store(to, tile, task.sums(scratch, tile)[row]);
      continue;
    }
    for (int64_t tile = 0; tile < task.tiles; ++tile) {
      store(values.data(), tile, task.sums(scratch, tile)[row]);
    }
    if (out.addend != nullptr) {
      if (out.addend_rows || row == 0) {
        const int64_t from = (out.addend_rows ? at : column) * size_of(out.addend_dtype);
        kernels.widen(static_cast<const std::byte*>(out.addend) + from, out.addend_dtype, count,
                      addend.data());
      }
      for (int64_t i = 0; i < count; ++i) values[i] += addend[i];
    }
    kernels.narrow(values.data(), count, out.dtype, to);
  }
}

}  // namespace packmul::detail::cpu
