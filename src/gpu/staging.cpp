#include "gpu/staging.h"

#include <algorithm>
#include <limits>

#include "gpu/arguments.h"

namespace packmul::detail::gpu {
namespace {

constexpr int kMostRows = 128;
constexpr int kRowsStep = 32;
constexpr int kMostSlices = 32;
constexpr int kReservedBytes = 1024;  // the driver's, for each block

// No less than cuda/kernel/stages.h needs for three stages, or for its sums.
int least_shared_bytes(int threads, int rows, int bits) {
  const bool plain = bits == 16;
  // Lines of codes have gaps between them, of at most a quarter.
  const int weights = threads * kStep * bits / 8 * (plain ? 4 : 5) / 4;
  // Two steps' scales and offsets, for spans of 16, and the largest table.
  const int lasting = plain ? 0 : 2 * 2 * (threads * kStep / 16) * 4 + 256 * 4;
  constexpr int kForAlignment = 2048;
  const int sums = rows * (threads + 4) * 4;
  return std::max(3 * (rows * kStep * 2 + weights) + lasting, sums) + kForAlignment;
}

Staging staging_for(const Processor& processor, const Work& work, int rows, const Wish& wish) {
  const auto room_for = [&](int threads) {
    return processor.shared_bytes / (least_shared_bytes(threads, rows, work.bits) + kReservedBytes);
  };
  const int threads = wish.threads > 0 && room_for(wish.threads) > 0 ? wish.threads : 128;
  const int together =
      std::min(wish.together > 0 ? wish.together : 256 / threads, room_for(threads));
  return {.threads = threads,
          .together = together,
          .shared_bytes = (processor.shared_bytes / together - kReservedBytes) / 1024 * 1024,
          .warpgroups = processor.warpgroups && !wish.avoids_warpgroups,
          .left_across = work.left_across,
          .right_across = work.right_across};
}

// In an H100's cycles, roughly: a step waits for the tensor cores, or for the instructions that
// bench/sass.py counts.
int64_t time_of(const Processor& processor, const Work& work, int rows, int slices) {
  const int64_t steps = ceil_div(ceil_div(work.depth, kStep), slices);
  const int64_t filled =
      ceil_div(work.depth, std::max<int64_t>(steps, 1) * kStep);  // of the slices
  const int64_t blocks = ceil_div(work.outputs, 128) * ceil_div(work.rows, rows) * filled;
  const int64_t turns = ceil_div(blocks, processor.multiprocessors);
  const int64_t step = std::max(4 * rows, 270 + rows / 2) + 80;
  const int64_t finish = slices > 1 ? 3000 + slices * work.rows * work.outputs / 400 : 0;
  // A block that has a multiprocessor to itself has nothing to hide its waits behind.
  const int64_t time = std::max(turns * 10, int64_t{18}) * (steps + 3) * step / 10 + finish;
  // Too rough to decide a near tie, which goes to the route that leaves no multiprocessor idle.
  return blocks < processor.multiprocessors ? time + time / 16 : time;
}

}  // namespace

Route staged_route(const Processor& processor, const Work& work, const Wish& wish) {
  const int64_t steps = ceil_div(work.depth, kStep);
  const auto enough =
      static_cast<int>(std::clamp<int64_t>(round_up(work.rows, kRowsStep), kRowsStep, kMostRows));
  Route route{.kind = Kind::kStages, .rows = enough};
  int64_t best = std::numeric_limits<int64_t>::max();
  for (int rows = enough; rows > 0 && !work.grouped; rows -= kRowsStep) {
    for (int slices = 1; slices <= kMostSlices && (slices == 1 || 2 * slices <= steps); ++slices) {
      const int64_t time = time_of(processor, work, rows, slices);
      if (time >= best) continue;
      best = time;
      route.rows = rows;
      route.slices = slices;
    }
  }
  if (wish.rows > 0) route.rows = wish.rows;
  if (wish.slices > 0 && !work.grouped) route.slices = wish.slices;
  if (work.left_across) route.rows = static_cast<int>(round_up(route.rows, kStep));
  route.staging = staging_for(processor, work, route.rows, wish);
  return route;
}

}  // namespace packmul::detail::gpu
