// Each thread's working memory. Beyond a fixed part, it holds a row of activations and a task's
// patches, and never grows with a weight.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <vector>

#include "cpu/activations.h"
#include "cpu/kernels.h"

namespace packmul::detail::cpu {

// The most tiles of 16 outputs in one task, and the most rows in a task that wide.
inline constexpr int kTaskRows = 192;
inline constexpr int kTaskTiles = 16;

struct alignas(kCacheLine) Scratch {
  /// Ragged spans can be single inputs, and need one entry more.
  static constexpr int kMostSpans = kFloatChunk + 1;
  using Tile = std::array<FloatLine, kFloatChunk>;

  Tile tile;
  Tile second_tile;
  std::array<SpanScales, kMostSpans> scales;
  std::array<SpanScales, kFastChunk / 16> rounded_scales;
  std::array<FloatLine, kTaskTiles * kTaskRows> sums;
  std::array<Tile, kTaskTiles> float_tiles;
  std::array<std::byte, kFastChunk * kLanes> widened_codes;
  std::array<FloatLine, kMostSpans> sampled_scales;
  std::array<FloatLine, kMostSpans> sampled_offsets;
  std::array<Boundary, kMostSpans> boundaries;
  std::vector<Patch> patches;
  std::vector<float> moved_row;
};

/// Adds the products of some neighbouring tiles to their sums, which follow each other.
inline void multiply_tiles(const Kernels& kernels, const Scratch::Tile* tiles, int64_t count,
                           int64_t depth, const Rows& x, FloatLine* sums) {
  for (int64_t done = 0; done < count;) {
    const bool several = count - done >= kernels.float_tiles;
    (several ? kernels.multiply_float_tiles : kernels.multiply_floats)(
        {reinterpret_cast<const std::byte*>(tiles + done), nullptr, nullptr, 0, depth}, x,
        sums + done * x.count);
    done += several ? kernels.float_tiles : 1;
  }
}

inline Scratch& thread_scratch() {
  thread_local const auto scratch = std::make_unique<Scratch>();
  return *scratch;
}

}  // namespace packmul::detail::cpu
