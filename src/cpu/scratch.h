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

// Inputs taken at a time, so that a tile of either kind is 16 KiB, half of a first-level cache.
inline constexpr int kFastChunk = 1024;
inline constexpr int kFloatChunk = 256;
// The most rows, and tiles of 16 outputs, in one task.
inline constexpr int kTaskRows = 192;
inline constexpr int kTaskTiles = 16;

struct alignas(kCacheLine) Scratch {
  /// Ragged spans can be single inputs, and need one entry more.
  static constexpr int kMostSpans = kFloatChunk + 1;
  using Tile = std::array<FloatLine, kFloatChunk>;

  Tile tile;
  Tile second_tile;
  std::array<SpanScales, kMostSpans> scales;
  std::array<FloatLine, kTaskTiles * kTaskRows> sums;
  std::array<Tile, kTaskTiles> transposed;
  std::array<std::byte, kFastChunk * kLanes> widened_codes;
  std::array<FloatLine, kMostSpans> sampled_scales;
  std::array<FloatLine, kMostSpans> sampled_offsets;
  std::array<Boundary, kMostSpans> boundaries;
  std::vector<Patch> patches;
  std::vector<float> moved_row;
};

inline Weights float_tile(const Scratch::Tile& tile, int64_t depth) {
  return {reinterpret_cast<const std::byte*>(tile.data()), nullptr, nullptr, 0, depth};
}

inline Scratch& thread_scratch() {
  thread_local const auto scratch = std::make_unique<Scratch>();
  return *scratch;
}

}  // namespace packmul::detail::cpu
